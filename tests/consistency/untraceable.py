"""The calls that cannot be captured, and so get no verdict: a list that is kept in the repository.

A line has an overload, a mode, and the default run's calls that are untraceable in that mode, or
the word `all` if no call gets a verdict. `--update-untraceable` rewrites the lines of the overloads
that a run tests. The file imports nothing, since pytest's own process writes the list.
"""

import functools
import importlib.metadata
import pathlib

LIST = pathlib.Path(__file__).with_name("untraceable.txt")
ALL = ["all"]


def _heading():
    version = ".".join(importlib.metadata.version("torch").split(".")[:2])
    return f"# Made by `nox -s untraceable`, with torch {version}."


@functools.cache
def _read():
    heading, *lines = LIST.read_text(encoding="utf-8").splitlines()
    entries = {}
    for overload, mode, *calls in map(str.split, lines):
        entries.setdefault(overload, {})[mode] = calls
    return heading, entries


def is_for_this_pytorch():
    """Another version has other samples, and other gaps."""
    return _read()[0] == _heading()


def listed(op):
    """The overload's untraceable calls, by mode."""
    return _read()[1].get(str(op), {})


def update(found):
    """`found` has, by the name of each overload that was tested, what `listed` is to give."""
    lines = [
        " ".join([overload, mode, *calls])
        for overload, by_mode in (_read()[1] | found).items()
        for mode, calls in by_mode.items()
    ]
    LIST.write_text("\n".join([_heading(), *sorted(lines), ""]), encoding="utf-8", newline="\n")
    _read.cache_clear()
