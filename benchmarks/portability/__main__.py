"""Hand ordinary models, from both exporters, to other consumers, and count where they work.

Each model is exported with static and with dynamic shapes. The exit status is 1 if our graph fails
where stock's works, or gives wrong values where stock's does not.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import onnxscript_ops
from benchmarks.case import Case, quieten, tensors
from benchmarks.portability import consumer
from benchmarks.portability.models import MODELS

MODES = ("static", "dynamic")


def write(name: str, case: Case, exporters: dict[str, Callable[..., Any]], folder: Path) -> None:
    for feed, args in enumerate([case.args, *case.more_args]):
        with torch.no_grad():
            sides = {"i": tensors(args), "o": tensors(case.model(*args))}
        arrays = {f"{side}{n}": x.numpy() for side, xs in sides.items() for n, x in enumerate(xs)}
        np.savez(folder / f"{name}.{feed}.npz", **arrays)
    names = [f"i{index}" for index in range(len(case.args))]
    for mode, shapes in zip(MODES, (None, case.dynamic_shapes)):
        for who, export in exporters.items():
            path = folder / f"{name}.{mode}.{who}.onnx"
            options = {"input_names": names, "external_data": False, "verbose": False}
            try:
                export(case.model, case.args, path, dynamic_shapes=shapes, **options)
            except torch.onnx.OnnxExporterError as error:
                print(f"{path.stem} was not exported: {str(error).splitlines()[0]}")


def is_behind(kind: str, python: str, folder: Path, cells: list[str]) -> bool:
    command = [python, "-P", consumer.__file__, kind, str(folder)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    stock, ours = (
        [found.get(f"{cell}.{who}", ("fails", "it was not exported")) for cell in cells]
        for who in ("stock", "ours")
    )
    counts = (sum(status == "ok" for status, _ in side) for side in (ours, stock))
    print("{}: ours {}, stock {}, of {}".format(kind, *counts, len(cells)), flush=True)
    lost = [
        f"  {cell} {status}: {detail}"
        for cell, (theirs, _), (status, detail) in zip(cells, stock, ours)
        if theirs == "ok" != status or status == "wrong" != theirs
    ]
    sys.stdout.writelines(f"{line}\n" for line in lost)
    return bool(lost)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("consumers", nargs="+", metavar="KIND[=PYTHON]", help=", ".join(consumer.LOADERS))
    add("--only", default="", metavar="REGEX", help="only models of such a name")
    add("--target", default="onnxruntime")
    options = parser.parse_args()
    consumers = {kind: python for kind, _, python in (c.partition("=") for c in options.consumers)}
    chosen = [name for name in MODELS if re.search(options.only, name)]
    if not chosen or not set(consumers) <= set(consumer.LOADERS):
        parser.error(f"the models are {list(MODELS)}, and the consumers {list(consumer.LOADERS)}")
    quieten()
    ours = functools.partial(onnxscript_ops.export, target=options.target)
    with tempfile.TemporaryDirectory() as place:
        for name in chosen:
            torch.manual_seed(0)
            write(name, MODELS[name](), {"stock": torch.onnx.export, "ours": ours}, Path(place))
        cells = [f"{name}.{mode}" for name in chosen for mode in MODES]
        behind = [
            is_behind(kind, python or sys.executable, Path(place), cells)
            for kind, python in consumers.items()
        ]
    return int(any(behind))


if __name__ == "__main__":
    sys.exit(main())
