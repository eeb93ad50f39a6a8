"""Known failures, as data. Each module here has a list `ROWS`, for one family or platform.

    ROWS = [
        xfail(
            aten.mode.default,
            dtypes=[torch.bool],
            when=lambda call: call["self"].numel() > 16,
            failure="wrong",
            reason="Among equal values, PyTorch's index depends on an unstable sort",
        ),
    ]

A row is strict: if nothing that it matches fails in the way it says, the overload's test fails.
"""

import dataclasses
import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Sequence

import torch
from packaging.specifiers import SpecifierSet

aten, prims = torch.ops.aten, torch.ops.prims

MODES = ("eager", "static", "dynamic")
#: Other values or shapes; a refusal to translate; a graph for fewer sizes than PyTorch takes; the
#: runtime's refusal to load; its error.
FAILURES = ("wrong", "refused", "fixed", "load", "run")
#: Calls fail in one graph, and none alone. Only a row with a `message` can explain that.
ONLY_TOGETHER = "only when exported with others"


@dataclasses.dataclass(frozen=True)
class On:
    """The platforms that a row is about. What is left out may be anything."""

    os: str | None = None
    cpu: str | None = None
    runtime: str | None = None
    version: str | None = None  # such as ">=1.16,<1.27"
    provider: str | None = None

    def includes(self, platform):
        if self.version and not SpecifierSet(self.version).contains(platform.version, True):
            return False
        fields = ("os", "cpu", "runtime", "provider")
        return all(getattr(self, name) in (None, getattr(platform, name)) for name in fields)

    def __str__(self):
        words = (self.runtime, self.version, self.provider, self.os, self.cpu)
        return " ".join(filter(None, words)) or "all"


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    ops: Sequence
    reason: str
    #: One of FAILURES, or None for a call that is not run at all.
    failure: str | None
    #: A regular expression that the failure's message must contain.
    message: str = ""
    dtypes: Sequence | None = None
    modes: Sequence | None = None
    opsets: Sequence | None = None
    when: Callable | None = None
    on: On = On()
    #: The releases of PyTorch that have it, such as "<2.16".
    pytorch: str = ""
    #: Others have reported it, on a platform where the suite has not run. So it is not strict.
    reported: bool = False
    #: A gap in the runtime that any overload may meet. It is strict on those in `ops`.
    everywhere: bool = False

    def __post_init__(self):
        if not self.ops or not all(hasattr(op, "_schema") for op in self.ops):
            raise ValueError(f"a row needs overloads, such as aten.glu.default, not {self.ops}")
        if not self.reason.strip():
            raise ValueError("a row needs a reason")
        if self.failure not in (None, *FAILURES) or not set(self.modes or ()) <= set(MODES):
            raise ValueError(f"failure must be one of {FAILURES}, and modes among {MODES}")
        if self.everywhere and not self.message:
            raise ValueError("a row for every overload needs the message that tells its failure")

    def holds_on(self, platform):
        is_of_this_pytorch = SpecifierSet(self.pytorch).contains(torch.__version__, True)
        return is_of_this_pytorch and self.on.includes(platform)

    def matches(self, trial):
        call = trial.call
        facets = ((self.dtypes, call.dtype), (self.modes, trial.mode), (self.opsets, trial.opset))
        return (
            (self.everywhere or call.op in self.ops)
            and all(allowed is None or value in allowed for allowed, value in facets)
            and (self.when is None or bool(self.when(call)))
        )

    def explains(self, trial, failure):
        if failure.message.startswith(ONLY_TOGETHER) and not self.message:
            return False
        same = failure.kind == self.failure and re.search(self.message, failure.message)
        return bool(same) and self.matches(trial)


def xfail(*ops, failure, reason, **conditions):
    return Row(ops, reason, failure, **conditions)


def skip(*ops, reason, **conditions):
    """Only for a call that crashes or hangs the runtime."""
    return Row(ops, reason, None, **conditions)


@functools.cache
def rows():
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return [row for name in modules for row in importlib.import_module(name).ROWS]
