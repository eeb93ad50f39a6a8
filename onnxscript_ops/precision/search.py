"""Chooses what to narrow, in a number of trials that grows with the logarithm of the choices.

To try each choice alone would take time quadratic in the model. Squared errors of separate
roundings add up, so whole groups are tried, and only the worst group is split. That ranks the
choices by their error for what they gain. A bisection then finds how many must stay wide.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeAlias, TypeVar

from onnxscript_ops.precision.goal import Goal

#: Takes the most trials that there can be, and yields a function to call after each.
Progress: TypeAlias = Callable[[int], AbstractContextManager[Callable[[], object]]]

_SPLITS_PER_LEVEL = 6
_MOST_ATTEMPTS = 4


class Choice(Protocol):
    """One thing that may be narrowed."""

    @property
    def gain(self) -> float:
        """What narrowing this is worth beside the other choices. It is above 0."""

    @property
    def counts(self) -> bool:
        """Whether a graph in which only this is narrow can be said to have the precision."""


C = TypeVar("C", bound=Choice)


@dataclasses.dataclass(frozen=True)
class Outcome(Generic[C]):
    narrow: list[C]
    #: The choices that stay wide, the worst first.
    wide: list[C]
    error: float


def search(
    choices: Sequence[C],
    estimate: Callable[[Collection[C]], float],
    confirm: Callable[[Collection[C]], float],
    goal: Goal,
    progress: Progress,
) -> Outcome[C]:
    """Narrow as many as the goal allows, or raise ExportError. Similar choices should be adjacent.

    Both functions give the error with those choices narrow. `estimate` is the quick one, and
    `confirm` runs the graph that would be written.
    """
    levels = len(choices).bit_length()
    with progress(2 + 2 * (_SPLITS_PER_LEVEL + 1) * levels) as step:
        known: dict[frozenset[C], float] = {}

        def trial(narrow: Sequence[C]) -> float:
            if (key := frozenset(narrow)) not in known:
                known[key] = estimate(key)
                step()
            return known[key]

        ranked, aim, worst = None, goal.aim, 0.0
        for _ in range(_MOST_ATTEMPTS):
            narrow, wide = list(choices), list[C]()
            if trial(choices) > aim:
                if trial([]) > aim:
                    break
                ranked = ranked or _ranked(choices, trial, aim, _SPLITS_PER_LEVEL * levels)
                narrow, wide = _cut(ranked, trial, aim, levels)
                if not any(choice.counts for choice in narrow):
                    break
            error = max(trial(narrow), confirm(narrow))
            # Equally good roundings differ a little, which may take up some of the room.
            if error <= (goal.aim + goal.tolerance) / 2:
                return Outcome(narrow, wide, error)
            worst = max(worst, error)
            aim = trial(narrow) * max(0.25, 0.9 * goal.aim / error)
        raise goal.out_of_reach(trial([]), max(trial(choices), worst))


def _ranked(
    choices: Sequence[C], trial: Callable[[Sequence[C]], float], aim: float, splits: int
) -> dict[C, float]:
    """Each choice's share of the squared error, from the least for its gain to the most."""

    def loss(group: Sequence[C]) -> float:
        return max(0.0, trial(group) ** 2 - trial([]) ** 2)

    groups = [choices]
    for _ in range(splits):
        divisible = [group for group in groups if len(group) > 1]
        if sum(map(loss, divisible)) <= aim**2 / 4:  # these can all be narrow
            break
        group = max(divisible, key=lambda group: (loss(group), -len(group)))
        groups.remove(group)
        groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    losses = {choice: loss(group) / len(group) for group in groups for choice in group}

    def price(choice: C) -> tuple[bool, float]:
        """The key of the ranking. What cannot fit even alone goes last, whatever it would gain."""
        return losses[choice] > aim**2, losses[choice] / choice.gain

    return {choice: losses[choice] for choice in sorted(losses, key=price)}


def _cut(
    losses: dict[C, float], trial: Callable[[Sequence[C]], float], aim: float, extras: int
) -> tuple[list[C], list[C]]:
    """The longest start of the ranking that fits, with later ones that still do; and the rest."""
    ranked = list(losses)
    fits, fails = 0, len(ranked)
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if trial(ranked[:middle]) <= aim else (fits, middle)
    narrow, wide = ranked[:fits], ranked[fits : fits + 1]
    for choice in ranked[fits + 1 :]:
        if extras and trial(narrow) ** 2 + losses[choice] <= aim**2:
            extras -= 1
            if trial([*narrow, choice]) <= aim:
                narrow.append(choice)
                continue
        wide.append(choice)
    return narrow, sorted(wide, key=lambda choice: -losses[choice])
