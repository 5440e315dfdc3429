"""The Horovod backend. Private. Every module but `install` imports Horovod, so none is imported early."""
