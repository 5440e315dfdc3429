"""Training that goes on when ranks are lost or join, for `rg.elastic` and for `hvd.elastic`.

runner     calls the program's function in one world after another
world      starts and ends one of those
state      what `rg.elastic` gives the function, and when it commits
commits    copies of the program's state in host memory, and loading them
"""
