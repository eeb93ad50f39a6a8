"""Writes a folder so that the runtime finds one whole model there at every instant.

Several files cannot be replaced in one step, but `genai_config.json` names the graphs. So it first
names a copy of the earlier ones, and the new one takes its place when all else is there.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import onnx_ir as ir

from onnxscript_ops.exporter.serialization import MOST_BYTES_IN_ONE_FILE

CONFIG = "genai_config.json"
_DRAFTS, _EARLIER, _LOCK = ".saving", ".earlier", ".saving.lock"
_SHARED = "shared.onnx.data"
#: Smaller tensors stay in the graph, where shape inference can read them.
_SMALL = 256


def write_graphs(models: Mapping[str, ir.Model], place: Path, external_data: bool) -> None:
    """Write the graphs. With `external_data`, a weight that several of them have is stored once."""
    stored: dict[str, list[list[ir.Value]]] = collections.defaultdict(list)
    equal = _equal_weights(models)
    size = sum(x.const_value.nbytes for (_, x), *_ in equal if x.const_value is not None)
    if external_data or size > MOST_BYTES_IN_ONE_FILE:
        for uses in equal:
            files = {file for file, _ in uses}
            stored[_SHARED if len(files) > 1 else f"{files.pop()}.data"].append(
                [x for _, x in uses]
            )
    for file, groups in stored.items():
        tensors = [group[0].const_value for group in groups if group[0].const_value is not None]
        for group, x in zip(
            groups, ir.external_data.convert_tensors_to_external(tensors, place, file)
        ):
            for value in group:
                value.const_value = ir.ExternalTensor(
                    file, x.offset, x.length, x.dtype, shape=x.shape, name=str(value.name)
                )
    for file, model in models.items():
        ir.save(model, place / file)


def _equal_weights(models: Mapping[str, ir.Model]) -> list[list[tuple[str, ir.Value]]]:
    weights = [
        (file, value, value.const_value)
        for file, model in models.items()
        for graph in model.graphs()
        for value in graph.initializers.values()
        if value.const_value is not None and value.const_value.nbytes > _SMALL
    ]
    holders = collections.defaultdict(set)
    for file, _, x in weights:
        holders[x.dtype, tuple(x.shape)].add(file)
    groups = collections.defaultdict(list)
    for file, value, x in weights:
        kind = x.dtype, tuple(x.shape)
        content = hashlib.sha256(x.tobytes()).digest() if len(holders[kind]) > 1 else id(value)
        groups[kind, content].append((file, value))
    return list(groups.values())


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder for drafts, whose files move in if the block ends well."""
    is_new, drafts = not folder.exists(), folder / _DRAFTS
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / _LOCK):
            try:
                shutil.rmtree(drafts, ignore_errors=True)  # left by an export that was killed
                drafts.mkdir()
                yield drafts
                _move_in(drafts, folder)
            finally:
                shutil.rmtree(drafts, ignore_errors=True)
                if not any(x.startswith(_EARLIER) for x in _graphs_named(folder)):
                    shutil.rmtree(folder / _EARLIER, ignore_errors=True)
                with contextlib.suppress(OSError):  # on Windows, the release removes it
                    (folder / _LOCK).unlink()
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _config_of(folder: Path) -> dict[str, dict[str, object]]:
    try:
        config = json.loads((folder / CONFIG).read_text("utf-8-sig"))
    except (FileNotFoundError, ValueError):
        return {}
    return config if isinstance(config, dict) and isinstance(config.get("model"), dict) else {}


def _parts(config: dict[str, dict[str, object]]) -> list[dict[str, str]]:
    return [x for x in config.get("model", {}).values() if isinstance(x, dict) and "filename" in x]


def _graphs_named(folder: Path) -> list[str]:
    return [part["filename"] for part in _parts(_config_of(folder))]


def _move_in(drafts: Path, folder: Path) -> None:
    new = [x.name for x in drafts.iterdir() if x.name != CONFIG]
    names = {*new, *(f"{x}.data" for x in new if x.endswith(".onnx")), _SHARED}
    old = [name for name in names if (folder / name).is_file()]
    for name in {*new, CONFIG}:
        if (folder / name).is_file():
            shutil.copymode(folder / name, drafts / name)
    aside = drafts / "replaced"
    aside.mkdir()
    moves = _diversion(folder, aside)
    # A graph leaves before its data and arrives after it, so that it never meets another's.
    moves += [(folder / x, aside / x) for x in sorted(old, key=lambda x: not x.endswith(".onnx"))]
    moves += [(drafts / x, folder / x) for x in sorted(new, key=lambda x: x.endswith(".onnx"))]
    done = []
    try:
        for source, target in [*moves, (drafts / CONFIG, folder / CONFIG)]:
            done.append((source, target))
            os.replace(source, target)
    except BaseException:
        if (drafts / CONFIG).exists():
            for source, target in reversed(done):
                if not source.exists():
                    os.replace(
                        *((aside / CONFIG, target) if target.name == CONFIG else (target, source))
                    )
        raise


def _diversion(folder: Path, aside: Path) -> list[tuple[Path, Path]]:
    """Copies the earlier model, and gives the move that has the runtime load that copy."""
    config, copy = _config_of(folder), folder / _EARLIER
    parts = [x for x in _parts(config) if Path(x["filename"]).name == x["filename"]]
    if not parts:  # there is none, or a killed export has left it diverted
        return []
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for name in {_SHARED, *(x["filename"] + end for x in parts for end in ("", ".data"))}:
        if (folder / name).is_file():
            shutil.copy2(folder / name, copy / name)
    for part in parts:
        part["filename"] = f"{_EARLIER}/{part['filename']}"
    shutil.copy2(folder / CONFIG, aside / CONFIG)
    diverted = aside / "diverted.json"
    diverted.write_text(json.dumps(config, indent=2), encoding="utf-8")
    return [(diverted, folder / CONFIG)]
