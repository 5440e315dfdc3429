"""The launchers and groups on which the suite runs."""

from pathlib import Path

from rankgroup._tools.launchers import ALL

ROOT = Path(__file__).parents[1]

# Each launcher with its own backend: all the engines and controllers that there are.
NATURAL = [each.name for each in ALL[1:] if each.is_natural]

LAUNCHERS = {each.name: each for each in ALL}
PYTHON = LAUNCHERS["python"]


def groups_for(size):
    """The world, and groups that are unsorted, overlapping, without rank 0, and of one rank."""
    return {
        1: [[0]],
        3: [[0, 1, 2], [2, 1], [1, 2, 0]],
        4: [[0, 1, 2, 3], [2, 0], [3, 1, 2], [1]],
    }[size]


STATIC = groups_for(4)
