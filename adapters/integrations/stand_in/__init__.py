"""`rankgroup run` puts this folder on `sys.path`, so that a script and its children import its `horovod`."""
