"""The register of functions that have a form for symbolic values.

A form takes the site and the call's arguments, and gives NotImplemented if the function will do.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from onnxscript_ops.torch_compat import is_fake

#: The forms, keyed by the function's id, since not all that a model calls can be hashed.
FORMS: dict[int, Callable[..., Any]] = {}


def form_of(*functions: Any) -> Callable[[Any], Any]:
    def register(form: Any) -> Any:
        FORMS.update(dict.fromkeys(map(id, functions), form))
        return form

    return register


def number(x: object) -> Any:
    return x.item() if isinstance(x, torch.Tensor) and is_fake(x) else x
