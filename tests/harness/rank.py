"""What a test can ask of the harness from inside a rank. None of it goes through rankgroup."""

connection = None
number = 0
size = 1


def sync(mine=None):
    """Wait until every rank has called this, and return what each passed."""
    connection.send(("sync", mine))
    return connection.recv()
