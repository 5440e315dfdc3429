"""The MPI backend. Private. Importing any module here initialises MPI, so none is imported early."""
