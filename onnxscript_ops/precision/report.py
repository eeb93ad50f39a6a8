"""What narrowing came to, for people and for the model's metadata."""

from __future__ import annotations

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping

import onnx_ir as ir

METADATA_KEY = "precision"
UNTRIED = "no sample runs it on anything but zeros"
_MOST_LINES = 12


@dataclasses.dataclass(frozen=True)
class Kept:
    """A part of the model that stayed wider than was asked."""

    module: str
    #: `file:line`.
    source: str
    #: An operator, or the name of a weight.
    what: str
    reason: str

    @staticmethod
    def at(origin: Mapping[str, str], reason: str, what: str | None = None) -> Kept:
        """A part from a node's metadata, which is `origin`."""
        operator = origin.get("aten_op", "").removeprefix("aten.").partition(".")[0]
        return Kept(origin.get("module", ""), origin.get("source", ""), what or operator, reason)


@dataclasses.dataclass(frozen=True)
class PrecisionReport:
    """What `precision` came to. `str` gives a summary."""

    precision: str
    tolerance: float
    #: The largest relative error of any output on any sample.
    error: float
    #: How many inputs it was measured on.
    samples: int
    #: Bytes of weights and constants, now and before narrowing.
    size: int
    original_size: int
    #: What stayed wide, and why. Those that were measured to lose most come first.
    wide: tuple[Kept, ...] = ()

    def __str__(self) -> str:
        share = f", {self.size / self.original_size:.0%} of what they were" * bool(
            self.original_size
        )
        lines = [
            f"{self.precision}: an error of {self.error:.2g} on {self.samples} "
            f"input{'s' * (self.samples > 1)}, within {self.tolerance:g}. "
            f"The weights take {_bytes(self.size)}{share}."
        ]
        groups: dict[tuple[str, str], list[Kept]] = collections.defaultdict(list)
        for kept in self.wide:
            groups[kept.source, kept.reason].append(kept)
        lines += ["Kept wide:"] * bool(groups)
        for (source, reason), alike in list(groups.items())[:_MOST_LINES]:
            place = _first(kept.module or "the model" for kept in alike)
            names = (kept.what.removeprefix(f"{kept.module}.") for kept in alike)
            lines.append(f"  {_first(names)} of {place}, at {source}: {reason}")
        if len(groups) > _MOST_LINES:
            lines.append(f"  and at {len(groups) - _MOST_LINES} more places, which `wide` lists")
        return "\n".join(lines)

    def store(self, model: ir.Model) -> None:
        model.metadata_props[METADATA_KEY] = json.dumps(dataclasses.asdict(self))

    @staticmethod
    def stored_in(model: ir.Model) -> PrecisionReport | None:
        """The report in a model's metadata.

        None if there is none, or the key holds something else.
        """
        try:
            fields = json.loads(model.metadata_props[METADATA_KEY])
            return PrecisionReport(**fields | {"wide": tuple(Kept(**x) for x in fields["wide"])})
        except (KeyError, TypeError, ValueError):
            return None


def stored_bytes(initializers: Iterable[ir.Value]) -> int:
    return sum(x.const_value.nbytes for x in initializers if x.const_value is not None)


def _first(names: Iterable[str]) -> str:
    first, *others = dict.fromkeys(names)
    return f"{first} and {len(others)} more" if others else first


def _bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count:,} bytes"
