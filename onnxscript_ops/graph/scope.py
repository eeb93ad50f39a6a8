"""What holds at the place in a graph where nodes are being recorded."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Hashable
from typing import Any

from onnxscript_ops.graph.size import Dim
from onnxscript_ops.graph.tensor import Tensor


@dataclasses.dataclass
class Scope:
    """A subgraph starts with all that its parent has, and the parent learns nothing from it."""

    #: What has been computed, so that it is recorded once.
    memo: ChainMap[Hashable, Any] = dataclasses.field(default_factory=ChainMap)
    #: The conditions that a check or a branch has settled.
    facts: ChainMap[Hashable, bool] = dataclasses.field(default_factory=ChainMap)
    #: Our size for each formula of PyTorch's symbols.
    symbols: ChainMap[Hashable, Dim] = dataclasses.field(default_factory=ChainMap)
    #: A zero that exists only once every check so far has passed.
    token: Tensor | None = None
    is_in_loop: bool = False
    #: Whether PyTorch's sizes are taken on at all, and whether its constant ones are in doubt.
    trusts_sizes: bool = True
    doubts_constant_sizes: bool = False

    def child(self) -> Scope:
        return dataclasses.replace(
            self,
            memo=self.memo.new_child(),
            facts=self.facts.new_child(),
            symbols=self.symbols.new_child(),
        )
