"""`export_pretrained`: from a checkpoint's name to a folder that other programs load.

`docs/pretrained.md` is the manual. Read `exporting` for the order of the work.
"""

from __future__ import annotations

import importlib.util
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxscript_ops import targets
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.pretrained import samples as sample_files
from onnxscript_ops.pretrained.errors import CheckpointError, MismatchError
from onnxscript_ops.pretrained.options import Options
from onnxscript_ops.pretrained.samples import Sample
from onnxscript_ops.pretrained.summary import Summary

if TYPE_CHECKING:
    from onnxscript_ops.pretrained.exporting import Job

__all__ = ["MismatchError", "Summary", "export_pretrained", "verify_pretrained"]

LAYOUTS = ("hub", "genai")


def export_pretrained(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    precision: str | Sequence[str] = "float32",
    tolerance: float | None = None,
    layout: str = "hub",
    task: str | None = None,
    samples: Sequence[Sample] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    target: str | None = None,
    opset_version: int | None = None,
    verbose: bool | None = None,
) -> Summary:
    """Export a transformers checkpoint to a folder, with its tokenizer, processor and settings.

    Each graph is checked against PyTorch at several sizes. If one differs, or anything else fails,
    it raises ExportError and the folder is as it was.

    Args:
        name: A name on the Hugging Face hub, or a local folder.
        folder: It is made if need be.
        precision: One or several of "float32", "float16", "int8" and "int4", each with its graphs.
        tolerance: As for `export`. Beside a narrow precision, float32 keeps its default.
        layout: "hub", for Transformers.js and fastembed, or "genai", for onnxruntime-genai.
        task: Such as "feature-extraction". By default, that of the class that saved the checkpoint.
        samples: Inputs like the real ones. A string is a text. A `pathlib.Path` is a file of texts,
            a picture, a .wav file, or a folder of such files.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether Python code from the checkpoint's repository may run.
        target, opset_version, verbose: As for `export`.
    """
    precisions = [precision] if isinstance(precision, str) else list(dict.fromkeys(precision))
    if layout not in LAYOUTS:
        raise CheckpointError(f"layout is one of {', '.join(LAYOUTS)}, and not {layout!r}.")
    if layout == "genai" and len(precisions) > 1:
        raise CheckpointError(
            "A folder for onnxruntime-genai has one precision: write one for each."
        )
    if not precisions:
        raise CheckpointError("precision is empty: name at least one, such as float32.")
    has_narrow = set(precisions) != {"float32"}
    goals = [Goal.of(x, None if has_narrow and x == "float32" else tolerance) for x in precisions]
    if {"int8", "int4"} & set(precisions) and importlib.util.find_spec("torchao") is None:
        raise CheckpointError("int8 and int4 need the package torchao, which is not installed.")
    targets.checked_opset(targets.find(target or targets.DEFAULT_TARGET), opset_version)
    job = _job(name, folder, task, samples, revision, trust_remote_code, verbose)
    from onnxscript_ops.pretrained import exporting

    options = Options(opset_version=opset_version, verbose=verbose)
    if target is not None:
        options["target"] = target
    return exporting.export(job, layout, goals, options)


def verify_pretrained(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    task: str | None = None,
    samples: Sequence[Sample] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    verbose: bool | None = None,
) -> Summary:
    """Check every graph of a folder from `export_pretrained` against the checkpoint in PyTorch.

    The arguments are those of `export_pretrained`. The task is by default the one that was
    exported. A difference raises nothing: the summary's `ok` is then false.
    """
    job = _job(name, folder, task, samples, revision, trust_remote_code, verbose)
    from onnxscript_ops.pretrained import exporting

    return exporting.verify(job)


def _job(
    name: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    task: str | None,
    samples: Sequence[Sample] | None,
    revision: str | None,
    trust_remote_code: bool,
    verbose: bool | None,
) -> Job:
    if importlib.util.find_spec("transformers") is None:
        raise CheckpointError(
            "A checkpoint needs the package transformers, which is not installed."
        )
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # transformers imports torchao, which lists kernels it lacks
    try:
        from onnxscript_ops.pretrained.exporting import Job
        from onnxscript_ops.pretrained.source import Source
    finally:
        logging.disable(silenced)
    source = Source(os.fspath(name), revision, bool(trust_remote_code))
    if revision and source.is_local:
        raise CheckpointError(
            f"{source.name} is a folder, and only a name on the hub has revisions."
        )
    return Job(source, Path(folder), task, sample_files.read(samples), verbose)
