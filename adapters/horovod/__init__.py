"""The Horovod backend. Private; importing this package does not import Horovod."""
