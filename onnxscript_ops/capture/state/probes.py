"""Stand-ins for what a call has left, which tell whether a later call looks at it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from onnxscript_ops.capture.control_flow import Site, speculation
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.effects import contents
from onnxscript_ops.capture.overrides import draws
from onnxscript_ops.capture.reference import fingerprint
from onnxscript_ops.capture.state.lasting import Write
from onnxscript_ops.capture.tracer.recording import Restart
from onnxscript_ops.torch_compat import SYMBOLS, Args, Keywords, frames, pytree

_LARGE = 10**6
_MOST_TRACES = 12


class Read(Restart):
    """A result may depend on what an earlier call has left."""

    def __init__(self, write: Write) -> None:
        self.write = write


class Answers:
    """The answers that probes give in one trace, where Python asks for their truth or number."""

    def __init__(self, true_at: frozenset[Site] = frozenset()) -> None:
        self.true_at = true_at
        self.asked: dict[Site, Write] = {}

    def next_one(self, write: Write) -> bool:
        self.asked[site := Site.at(frames.deciding_frame())] = write
        current().has_guessed = True
        speculation.update()
        return site in self.true_at


def first_read(trace: Callable[[Answers], ExportedProgram]) -> Write | None:
    """A write that a later call reads: its probe reaches a result, or changes the program."""
    pending, tried, forms = [frozenset[Site]()], set[frozenset[Site]](), set[str]()
    asked: dict[Site, Write] = {}
    while pending:
        tried.add((answers := Answers(pending.pop())).true_at)
        try:
            forms.add(_form_of(trace(answers)))
        except Read as read:
            return read.write
        asked |= answers.asked
        if len(forms) > 1 or len(tried) > _MOST_TRACES:
            return list(asked.values())[-1]
        others = {answers.true_at | {site} for site in answers.asked}
        pending += others - tried - set(pending)
    return None


def _form_of(program: ExportedProgram) -> str:
    graphs = (x.graph for x in program.graph_module.modules() if hasattr(x, "graph"))
    constants = (x for x in program.constants.values() if isinstance(x, torch.Tensor))
    return str([*map(str, graphs), *map(fingerprint, constants)])


class Probe:
    """Stands for what an earlier call has left, and for all that is computed from that."""

    #: Tells `control_flow` to merge a probe with anything, and to ask it for the answer to `is`.
    is_probe = True
    _write: Write
    _kind: type
    _answers: Answers

    def __init__(self, write: Write, like: object, answers: Answers) -> None:
        vars(self).update(_write=write, _answers=answers, _kind=type(like))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        kind = self._kind
        numbers = dict(zip(SYMBOLS, (int, float, bool)))
        return torch.Tensor if issubclass(kind, torch.Tensor) else numbers.get(kind, kind)

    def _derive(self, *args: object, **kwargs: object) -> Probe:
        return self

    def __setattr__(self, name: str, value: object) -> None:
        pass

    def _read(self, *args: object) -> NoReturn:
        raise Read(self._write)

    def __getattr__(self, name: str) -> Probe:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return self._answers.next_one(self._write)

    def __int__(self) -> int:
        return _LARGE if self else 1

    def __float__(self) -> float:
        return float(int(self))

    def __format__(self, spec: str) -> str:
        return "<state>"

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Args = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        probe = next(x for x in pytree.tree_leaves((args, kwargs)) if type(x) is Probe)
        name = getattr(function, "__name__", "")
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        return probe._read() if is_write and type(args[0]) is not Probe else probe

    __call__ = __next__ = __getitem__ = __setitem__ = __neg__ = __abs__ = __round__ = _derive
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _derive  # type: ignore[assignment]
    __hash__ = __iter__ = __len__ = __index__ = __contains__ = _read


for _name in "add sub mul truediv floordiv mod pow matmul and or".split():
    for _prefix in ("", "r"):
        setattr(Probe, f"__{_prefix}{_name}__", Probe._derive)


@contextlib.contextmanager
def left_by_a_call(writes: list[Write], answers: Answers) -> Iterator[None]:
    """Puts the model in the state after a call, with a Probe for each value that varies."""
    with contextlib.ExitStack() as stack:
        for write in writes:
            if write.is_a_draw:
                stack.enter_context(draws.replaced_by(Probe(write, 0.5, answers)))
            owner, key, value = write.assignment or (None, None, contents.UNDEFINED)
            if value is contents.UNDEFINED or (key is ... and type(value) is not list):
                continue
            held = contents.read(owner) or {}
            before = list(held.values()) if key is ... else held.get(key, contents.UNDEFINED)
            stack.callback(contents.write, owner, key, before)
            if not write.varies:
                contents.write(owner, key, value)
                continue
            probed = (
                [Probe(write, x, answers) for x in value]  # type: ignore[union-attr]
                if key is ...
                else Probe(write, value, answers)
            )
            contents.write(owner, key, probed)
        yield


def refuse_probes_in(result: object) -> None:
    for x in pytree.tree_leaves(result):
        if type(x) is Probe:
            x._read()
