"""Says in one sentence when a dependency is a version that this release was not run with."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import onnx
import onnxscript
import torch

#: The oldest that works, and the first that has not been tried. pyproject.toml declares the same,
#: but for PyTorch's upper end: installing us must not replace someone's PyTorch.
RANGES = {
    "torch": ("2.13", "2.17"),
    "onnx": ("1.24", "2"),
    "onnxruntime": ("1.20", "2"),
    "onnxscript": ("0.7.2", "0.8"),
}


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _installing(name: str) -> str:
    oldest, untried = RANGES[name]
    return f'pip install "{name}>={oldest},<{untried}"'


def check(name: str, version: str) -> None:
    (oldest, untried), advice = RANGES[name], _installing(name)
    if _numbers(version) < _numbers(oldest):
        raise ImportError(f"onnxscript_ops cannot work with {name} {version}: {advice}")
    if _numbers(version) >= _numbers(untried):
        message = f"onnxscript_ops has not been tried with {name} {version}. If it fails: {advice}"
        warnings.warn(message, stacklevel=2)


def is_tried_torch(version: str) -> bool:
    """Whether this PyTorch was tried. A nightly or a release candidate never counts as tried."""
    is_release = re.fullmatch(r"[\d.]+(\.post\d+)?(\+.*)?", version) is not None
    return is_release and is_older(version, RANGES["torch"][1])


@contextlib.contextmanager
def blaming_untried_torch() -> Iterator[None]:
    """Turn a failed import of PyTorch's private names into a message about its version."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        is_of_another = isinstance(error, ImportError) and "torch" not in str(error)
        if is_tried_torch(torch.__version__) or is_of_another:
            raise
        raise ImportError(unfit_torch(f"a name that we use is gone ({error})")) from error


def unfit_torch(reason: str) -> str:
    """The sentence that refuses the installed PyTorch, and names the releases that work."""
    oldest, untried = RANGES["torch"]
    major, minor = _numbers(untried)
    return (
        f"onnxscript_ops works with PyTorch {oldest} to {major}.{minor - 1}, and cannot work with "
        f"{torch.__version__}, since {reason}: {_installing('torch')}"
    )


def is_older(version: str, than: str) -> bool:
    return _numbers(version) < _numbers(than)


def builds_in(folder: Path) -> list[str]:
    """The installed packages, such as onnxruntime-openvino, that each own `folder/onnxruntime`."""
    # Reading every record would slow the import. Builds are named onnxruntime* or ort*.
    installed = map(importlib.metadata.PathDistribution, sorted(folder.glob("o[nr]*.dist-info")))
    return [
        package.name
        for package in installed
        if re.search(r"^onnxruntime/__init__\.py,", package.read_text("RECORD") or "", re.MULTILINE)
    ]


def _cure(builds: list[str]) -> str:
    wanted = next((name for name in builds if name != "onnxruntime"), "onnxruntime")
    removal = f"pip uninstall -y {' '.join(builds)} && " if builds else ""
    return f"{removal}pip install {wanted}"


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime, and say so if pip has installed one of its builds over another."""
    spec = importlib.util.find_spec("onnxruntime")
    folders = spec.submodule_search_locations if spec else None
    builds = builds_in(Path(next(iter(folders))).parent) if folders else []
    try:
        module = importlib.import_module("onnxruntime")
        module.InferenceSession  # noqa: B018  # removing one of two builds leaves an empty package
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"ONNX Runtime is missing or damaged ({error}): {_cure(builds)}"
        ) from error
    if len(builds) > 1:
        warnings.warn(
            f"{' and '.join(builds)} have overwritten each other. Keep one: {_cure(builds)}",
            stacklevel=2,
        )
    return module


# Each module is asked its version, since builds such as onnxruntime-gpu go by other package names.
for _module in (torch, onnx, import_onnxruntime(), onnxscript):
    check(_module.__name__, _module.__version__)
