"""The state of a translation, and the steps that the rule for one kind of call may take."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from onnxscript_ops import torch_compat
from onnxscript_ops.errors import Unsupported
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.translation.slots import fakes

#: Stands for a fake result that has yet to be computed, since None is a result too.
UNKNOWN = object()


class BaseTranslator(abc.ABC):
    """What the rules for writes, views and control flow call back. `Translator` picks the rule."""

    def __init__(
        self,
        builder: Builder,
        fake_mode: Any,
        table: Mapping[Any, Callable[..., Any]] | None = None,
    ) -> None:
        self.builder, self.fake_mode, self.table = builder, fake_mode, table or {}
        #: Set for a program that was loaded from a file: its fake tensors share no storage.
        self.aliases_unknown = False
        self.autocast: tuple[str, torch.dtype] | None = None
        self.decomposing: list[Any] = []
        self.refused: dict[tuple[str, str], Unsupported] = {}
        self.first_error: Exception | None = None
        #: Called with the name and the slots of each node that runs exactly once.
        self.observe: Callable[[str, Any], None] = lambda name, slots: None
        self._observed = True
        #: The node that is being translated.
        self.node: torch.fx.Node | None = None
        self.has_writes = False
        #: For each body of a branch or a loop, what an earlier pass over it has found.
        self.findings: dict[Any, Any] = {}

    @abc.abstractmethod
    def walk(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        *,
        inline: bool = False,
        wanted: Sequence[int] | None = None,
    ) -> Any:
        """Translate a graph, given the slots of its placeholders. Returns those of its outputs.

        The nodes of an `inline` graph are named in the metadata; others go by the call around them.
        `wanted` picks outputs by position.
        """

    @abc.abstractmethod
    def call(self, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
        """Translate a call, with its writes and aliases. Returns the slots of its results."""

    @abc.abstractmethod
    def compute(self, op: Any, args: Any, kwargs: Any, fake: Any = UNKNOWN) -> Any:
        """Translate a call, and return the values of its results."""

    def fake_result(self, op: Any, args: Any, kwargs: Any) -> Any:
        with torch_compat.faking(self.fake_mode):
            return op(*fakes(args), **fakes(kwargs))
