"""A Python sequence or dict, at a position or a key that is known only when the graph runs."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from onnxscript_ops.capture.control_flow import items as item_forms
from onnxscript_ops.capture.control_flow import packing, tables
from onnxscript_ops.capture.control_flow.branches import branch
from onnxscript_ops.capture.control_flow.conversion import current
from onnxscript_ops.capture.control_flow.identity import Flag
from onnxscript_ops.capture.control_flow.merging import Mismatch
from onnxscript_ops.capture.tracer.recording import Unconvertible
from onnxscript_ops.torch_compat import is_fake

if TYPE_CHECKING:
    from onnxscript_ops.capture.control_flow.sites import Site

#: Up to this many items are chosen among by nested branches. More must be alike, and are gathered.
_MOST_BRANCHES = 64
SEQUENCES = (list, tuple, nn.ModuleList, nn.ParameterList, nn.Sequential)


class Choices:
    def __init__(self, site: Site, items: Any) -> None:
        self._site, self._items = site, items

    def __getitem__(self, index: Any) -> Any:
        site, count = self._site, len(self._items)
        index = index.item() if isinstance(index, torch.Tensor) and is_fake(index) else index
        index = torch.sym_ite(index, 1, 0) if isinstance(index, torch.SymBool) else index
        if not isinstance(index, torch.SymInt) or not count:
            return self._items[index]
        if count > _MOST_BRANCHES:
            with contextlib.suppress(Mismatch):
                rows = packing.packed(site, list(self._items))
                current().used.append(site)
                return rows[index]
            return self._items[index]
        current().require((index >= -count) & (index < count), True, site.file, IndexError)
        current().used.append(site)
        position, items = index % count, list(self._items)

        def among(first: int, last: int, use: Callable[[Any], Any]) -> Any:
            if first == last:
                return use(items[first])
            middle = (first + last) // 2
            arms = (lambda: among(first, middle, use)), (lambda: among(middle + 1, last, use))
            return branch(site, position <= middle, *arms)

        if not all(map(callable, items)):
            return among(0, count - 1, lambda item: item)
        return lambda *args, **kwargs: among(0, count - 1, lambda item: item(*args, **kwargs))


class Lookups:
    """Looks up keys that may hold symbols in a dict. `has` also searches a set or a sequence."""

    def __init__(self, site: Site, entries: Any) -> None:
        self._site, self._entries = site, entries

    def _search(self, key: object) -> tuple[list[Any], Any]:
        """The keys that may equal this one, and the position of the one that does, if any."""
        wanted, candidates = item_forms.taken_apart(key := _plain(key)).layout.shell, []
        for own in self._entries:
            shell = item_forms.taken_apart(_plain(own)).layout.shell
            if not (item_forms.is_key(shell) and item_forms.is_key(wanted)):
                raise Unconvertible(self._site, "a dynamic number is compared with an object")
            candidates += [own] * item_forms.are_alike(shell, wanted, as_keys=True)
        if not candidates:
            return [], 0
        current().used.append(self._site)
        try:
            keys = packing.packed(self._site, list(map(_plain, candidates)))
        except Mismatch as mismatch:
            raise Unconvertible(self._site, f"it searches keys, and {mismatch}") from None
        return candidates, keys.position_of(key)

    def has(self, key: object) -> Flag:
        candidates, position = self._search(key)
        return position < len(candidates)

    def __getitem__(self, key: object) -> Any:
        if not tables.holds_symbols(key):
            return self._entries[key]
        candidates, position = self._search(key)
        packing.require(self._site, position < len(candidates), KeyError)
        return Choices(self._site, [self._entries[own] for own in candidates])[position]

    def get(self, key: object, default: Any = None) -> Any:
        if not tables.holds_symbols(key):
            return NotImplemented
        candidates, position = self._search(key)
        if not candidates or default is not None:
            values = [self._entries[own] for own in candidates]
            return Choices(self._site, [*values, default])[position]
        # The dict may be a cache, written next.
        return tables.make_dynamic(self._site, self._entries)

    def __setitem__(self, key: object, value: object) -> None:
        if tables.holds_symbols(key):
            tables.make_dynamic(self._site, self._entries)
        self._entries[key] = value

    def __delitem__(self, key: object) -> None:
        if tables.holds_symbols(key):
            tables.make_dynamic(self._site, self._entries)
        del self._entries[key]

    def setdefault(self, key: object, default: Any = None) -> Any:
        is_symbolic = tables.holds_symbols(key)
        return tables.make_dynamic(self._site, self._entries) if is_symbolic else NotImplemented

    pop = setdefault


def numbered(table: Any, before: str, after: str) -> dict[int, object]:
    """The entries of a dict or a ModuleDict whose names are a number between two texts."""
    is_plain = getattr(type(table), "__getitem__", None) is nn.ModuleDict.__getitem__
    if not (is_plain or type(table) in (dict, collections.OrderedDict)):
        return {}
    pattern = re.compile(f"{re.escape(before)}(0|-?[1-9][0-9]*){re.escape(after)}")
    found = (pattern.fullmatch(name) for name in table if type(name) is str)
    return {int(match[1]): table[match[0]] for match in found if match}


def is_dynamic_integer(x: object) -> bool:
    if isinstance(x, torch.Tensor) and is_fake(x):
        return x.ndim == 0 and x.dtype in (torch.int32, torch.int64)
    return type(x) is torch.SymInt


def _plain(key: object) -> Any:
    """The key, with NumPy's integers and the members of an IntEnum turned into ints."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    return int(key) if isinstance(key, int | np.integer) and not tables.holds_symbols(key) else key
