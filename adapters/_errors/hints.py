"""The install commands that errors and `rankgroup doctor` suggest."""

GET_OPEN_MPI = "apt-get install openmpi-bin libopenmpi-dev"
GET_MPI4PY = "pip install mpi4py"
GET_HOROVOD = "rankgroup install-horovod"
