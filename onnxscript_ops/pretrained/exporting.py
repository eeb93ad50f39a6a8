"""The order of the work: load, run PyTorch, write, let go of the model, check, move in."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib.util
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import transformers

from onnxscript_ops.exporter.progress import stage
from onnxscript_ops.precision.goal import Goal
from onnxscript_ops.pretrained import checkpoint, folders, hub_layout
from onnxscript_ops.pretrained.errors import CheckpointError, MismatchError
from onnxscript_ops.pretrained.genai_layout import GenaiLayout
from onnxscript_ops.pretrained.hub_layout import HubLayout
from onnxscript_ops.pretrained.options import Options
from onnxscript_ops.pretrained.record import FILE, Record
from onnxscript_ops.pretrained.samples import Samples
from onnxscript_ops.pretrained.source import Source
from onnxscript_ops.pretrained.summary import Row, Summary

Layout = HubLayout | GenaiLayout
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


@dataclasses.dataclass(frozen=True)
class Job:
    source: Source
    folder: Path
    task: str | None
    samples: Samples
    verbose: bool | None


@dataclasses.dataclass(frozen=True)
class _Expected:
    """All that is needed of the model once it is gone, and the runtime holds the weights."""

    architecture: str
    fingerprint: str
    layout: Layout
    notes: list[str]
    files: dict[str, list[str]]


def export(job: Job, layout: str, goals: Sequence[Goal], options: Options) -> Summary:
    _check_destination(job.folder)
    with _quiet(job.verbose), folders.drafting(job.folder) as draft:
        earlier = Record.read(job.folder)
        expected = _run(job, layout, goals, draft, options)
        summary = _check(job, draft, expected, goals)
        if not summary.ok:
            raise MismatchError(summary)
        tolerances = {goal.precision: goal.tolerance for goal in goals}
        record = Record(layout, job.task, expected.fingerprint, tolerances, expected.files)
        record = record.after(earlier, job.folder)
        hub_layout.declare_external_data(draft, record.names)
        record.save(draft)
        stale = earlier.names - record.names if earlier else set()
        folders.move_in(draft, job.folder, stale)
    if gone := sorted(name for name in stale if name.endswith(".onnx")):
        summary.notes.append(f"Removed {', '.join(gone)}, of an earlier and different export.")
    beside = {f"onnx/{x.name}" for x in job.folder.glob("onnx/*.onnx")}
    if others := ", ".join(sorted(beside - record.names)):
        summary.notes.append(f"This command did not write {others}, which may be another model's.")
    return summary


def verify(job: Job) -> Summary:
    if not (record := Record.read(job.folder)):
        raise CheckpointError(f"{job.folder} has no {FILE}, so `export` did not write it.")
    goals = [Goal.of(*each) for each in record.tolerances.items()]
    with _quiet(job.verbose):
        expected = _run(dataclasses.replace(job, task=job.task or record.task), record.layout)
        if expected.fingerprint != record.fingerprint:
            expected.notes.append("The folder is from other weights or settings than these.")
        summary = _check(job, job.folder, expected, goals)
    absent = [name for name in record.files.get("", ()) if not (job.folder / name).is_file()]
    summary.rows.extend(Row(name, 0, math.inf, 0, "it is missing") for name in absent)
    return summary


def _check_destination(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"Cannot write into {folder}: it is not a folder.")
    if any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
        raise CheckpointError(
            f"{folder} holds a checkpoint, whose configuration would be replaced: choose another."
        )
    if (folder / "config.json").is_file() and not _configures_a_model(folder / "config.json"):
        raise CheckpointError(
            f"{folder} has a config.json that is no model's, and would be replaced: choose another."
        )


def _configures_a_model(path: Path) -> bool:
    if path.with_name(FILE).exists():
        return True
    try:
        return "model_type" in json.loads(path.read_bytes())
    except (ValueError, TypeError):
        return False


def _run(
    job: Job,
    layout: str,
    goals: Sequence[Goal] = (),
    draft: Path | None = None,
    options: Options | None = None,
) -> _Expected:
    """Do all the work that needs the model. With `draft`, write the folder there."""
    if layout == "genai" and importlib.util.find_spec("onnxruntime_genai") is None:
        raise CheckpointError(
            "This layout needs the package onnxruntime-genai, which is not installed."
        )
    with stage("loading", job.verbose):
        loaded = checkpoint.load(job.source, job.task)
    with stage("running PyTorch", job.verbose):
        chosen: Layout = (GenaiLayout if layout == "genai" else HubLayout)(loaded, job.samples)
    files = {}
    if draft is not None:
        loaded.save_settings(draft)
        files[""] = sorted(folders.files_in(draft))
        for goal in goals:
            chosen.write(loaded, goal, draft, options or Options())
            files[goal.precision] = sorted(folders.files_in(draft).difference(*files.values()))
    chosen.release_model()
    return _Expected(loaded.architecture, loaded.fingerprint(), chosen, loaded.notes, files)


def _check(job: Job, place: Path, expected: _Expected, goals: Sequence[Goal]) -> Summary:
    gc.collect()  # the model is in cycles
    rows = []
    for goal in goals:
        with stage(f"checking {goal.precision}", job.verbose):
            rows += expected.layout.check(place, goal)
    return Summary(job.folder, expected.architecture, rows, list(dict.fromkeys(expected.notes)))


@contextlib.contextmanager
def _quiet(verbose: bool | None) -> Iterator[None]:
    """Silence transformers. What it would warn of, such as missing weights, we refuse or note."""
    logging = transformers.logging
    with contextlib.ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        shows_progress = verbose is not False and sys.stderr is not None and sys.stderr.isatty()
        if logging.is_progress_bar_enabled() and not shows_progress:
            logging.disable_progress_bar()
            undo.callback(logging.enable_progress_bar)
        yield
