"""One ordered lane of calls for each set of members, with a deadline on every wait."""
