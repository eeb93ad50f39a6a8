"""The verdict on a whole model, exported once and run at other sizes, and on a list of them."""

from __future__ import annotations

import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import os
import re
import signal
import sys
import tempfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import onnx
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

import onnxscript_ops
from benchmarks.case import Case, apart, load, quieten

Build = Callable[[], Case]

MOST_BYTES = 12 << 30


def torchscript(model: Any, args: Any, path: str, dynamic_shapes: Any, **options: Any) -> None:
    names = [f"input_{index}" for index in range(len(args))]
    nested = (x if isinstance(x, tuple) else [x] for x in dynamic_shapes or ())
    axes = {name: list(each) for name, each in zip(names, (x for some in nested for x in some))}
    torch.onnx.export(model, args, path, dynamo=False, input_names=names, dynamic_axes=axes)
    exported = onnx.load(path, load_external_data=False)
    kept = {x.name for x in exported.graph.input}  # it drops the inputs that it does not use
    for index, (name, x) in enumerate(zip(names, args)):
        if name not in kept:
            dtype = onnx.helper.np_dtype_to_tensor_dtype(x.numpy().dtype)
            unused = onnx.helper.make_tensor_value_info(name, dtype, [None] * x.ndim)
            exported.graph.input.insert(index, unused)
    onnx.save(exported, path)


#: Only a model's first call is judged, which is all that the stock exporters translate.
EXPORTERS: dict[str, Callable[..., Any]] = {
    "ours": functools.partial(onnxscript_ops.export, state=False),
    "stock": torch.onnx.export,
    "torchscript": torchscript,
}


def build_stock_registry_once() -> None:
    """The stock exporter builds it for each export, which takes longer than a small one does."""
    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def axes_that_vary(tensors: Sequence[torch.Tensor]) -> dict[int, Any]:
    sizes = enumerate(zip(*(x.shape for x in tensors)))
    return {axis: torch.export.Dim.DYNAMIC for axis, each in sizes if len(set(each)) > 1}


def judge(build: Build, export: Callable[..., Any]) -> tuple[str, str]:
    """One of ok, stopped (at a check of the graph), refused, broken, wrong and not built."""
    torch.manual_seed(0)
    stage = "not built"
    try:
        case = build()
        _run(case, case.args)
        stage = "refused"
        with tempfile.TemporaryDirectory() as folder:  # one protobuf message holds only 2 GB
            path, shapes = os.path.join(folder, "model.onnx"), case.dynamic_shapes
            traced = _alone(case, case.args)  # a tracer may leave its tensors in the model
            program = export(traced.model, traced.args, path, dynamic_shapes=shapes, verbose=False)
            stage = "broken"
            session = load(path)
    except Exception as error:
        return stage, _one_line(error)
    served = [case.args, *(args for args in case.more_args if _is_served(case, args))]
    failures = {}
    for args in served:
        try:
            _alone(case, args).check(session)
        except AssertionError as error:
            return "wrong", _one_line(error)
        except Exception as error:
            is_check = args is not case.args and "assumption" in str(error)
            failures["stopped" if is_check else "broken"] = _one_line(error)
    checks = [x for x in getattr(program, "assumptions", ()) if not x.raises]
    notes = [f"assumes {x.condition} at {x.source}" for x in checks]
    return min(failures.items(), default=("ok", "; ".join([f"{len(served)} sizes", *notes])))


def _one_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _alone(case: Case, args: Any) -> Case:
    """Some models remember the size of their last input, so each run has a copy."""
    weights = {id(x): x for x in case.model.parameters()}
    model = copy.deepcopy(case.model, weights)
    return dataclasses.replace(case, model=model, args=copy.deepcopy(args), more_args=())


@torch.no_grad()
def _run(case: Case, args: Any) -> None:
    alone = _alone(case, args)
    alone.model(*alone.args)


def _is_served(case: Case, args: Any) -> bool:
    with contextlib.suppress(AssertionError, IndexError, RuntimeError, ValueError):
        _run(case, args)
        return True
    return False


def sweep_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    add = parser.add_argument
    add("--exporter", action="append", choices=EXPORTERS, help="default: all")
    add("--only", default="", metavar="REGEX", help="on the model's name")
    add("--share", default="0/1", metavar="R/M", help="the names whose hash is R modulo M")
    add("--seconds", type=int, default=300, help="the limit on one model's CPU time")
    return parser


def sweep(models: Mapping[str, Build], options: argparse.Namespace, first: Build) -> None:
    """Print each verdict and the totals, and exit with 1 if a graph of ours is wrong or broken.

    Each model has a process of its own. `first` is exported before these are forked, so that they
    find imported whatever an export needs.
    """
    quieten()
    build_stock_registry_once()
    remainder, modulus = map(int, options.share.split("/"))
    counts = {name: collections.Counter[str]() for name in options.exporter or EXPORTERS}
    for exporter in counts:
        judge(first, EXPORTERS[exporter])
    gc.freeze()  # or each process would copy every page that its first collection visits
    for name, build in models.items():
        if zlib.crc32(name.encode()) % modulus != remainder or not re.search(options.only, name):
            continue
        for exporter, count in counts.items():
            try:
                status, detail = apart(_confined, build, exporter, options.seconds)
            except BrokenProcessPool:
                status, detail = "broken", "it ran out of time, or crashed"
            print(name, exporter, status, detail, sep="\t", flush=True)
            if status == "not built":
                break
            count[status] += 1
    for exporter, count in counts.items():
        print(f"# {exporter}: {count['ok']} of {count.total()} ok; {dict(count)}")
    sys.exit(any(counts.get("ours", {}).get(status) for status in ("wrong", "broken")))


def _confined(build: Build, exporter: str, seconds: int) -> tuple[str, str]:
    import resource  # not on Windows, where the tests import this module

    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.alarm(10 * seconds)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    for stream in (1, 2):  # a stock exporter that fails prints its whole graph
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.autograd.set_multithreading_enabled(False)  # its threads can abort after a fork
    return judge(build, EXPORTERS[exporter])
