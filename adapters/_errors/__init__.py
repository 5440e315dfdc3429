"""The errors that users see: their classes, their wording, and the line of the program that they point to."""
