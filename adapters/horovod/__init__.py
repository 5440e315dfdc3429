"""The Horovod backend. Private. Every module but `launcher` imports Horovod, so none is imported early."""
