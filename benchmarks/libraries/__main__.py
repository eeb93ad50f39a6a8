"""Export other libraries' models at batch 1 with dynamic axes, and run them at other sizes.

The weights are random. Each model has a process and a time limit of its own.
"""

from __future__ import annotations

import argparse
import collections
import os
import re
import signal
import sys
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

import onnxscript_ops
from benchmarks.case import apart, quieten
from benchmarks.libraries import others, vision
from benchmarks.verdicts import judge

MODELS = vision.MODELS | others.MODELS


def torchscript(model: Any, args: Any, path: str, dynamic_shapes: Any, **options: Any) -> None:
    names = [f"input_{index}" for index in range(len(args))]
    axes = {name: list(each) for name, each in zip(names, dynamic_shapes[0])}
    torch.onnx.export(model, args, path, dynamo=False, input_names=names, dynamic_axes=axes)


EXPORTERS = {"ours": onnxscript_ops.export, "stock": torch.onnx.export, "torchscript": torchscript}


def verdict(name: str, exporter: str, seconds: int) -> tuple[str, str]:
    signal.alarm(seconds)
    for stream in (sys.stdout, sys.stderr):  # a stock exporter that fails prints its whole graph
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return judge(MODELS[name], EXPORTERS[exporter])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the model's name")
    parser.add_argument("--exporter", action="append", choices=EXPORTERS)
    parser.add_argument("--seconds", type=int, default=300, help="the limit for one model")
    options = parser.parse_args()
    quieten()
    has_failed = False
    for exporter in options.exporter or EXPORTERS:
        judge(others.MODELS["torch.lstm_tagger"], EXPORTERS[exporter])  # imports its tracer
        counts: collections.Counter[str] = collections.Counter()
        for name in filter(re.compile(options.only).search, MODELS):
            try:
                status, detail = apart(verdict, name, exporter, options.seconds)
            except BrokenProcessPool:
                status, detail = "broken", "it ran out of time, or crashed"
            counts[status] += 1
            print(exporter, name, status, detail, sep="\t", flush=True)
        print(f"# {exporter}:", ", ".join(f"{count} {status}" for status, count in counts.items()))
        has_failed |= exporter == "ours" and bool(counts.keys() - {"ok", "stopped", "refused"})
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
