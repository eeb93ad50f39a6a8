"""Time our exporter, and the graphs that it writes, beside the stock exporter and PyTorch eager.

Every ratio is a gain, so above 1 is better. A graph that is wrong is not timed.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import onnxscript_ops
from benchmarks import operators
from benchmarks.case import Case, Function, apart, feed, load, one_call, quieten

GROUPS = ("blocks", "models", "imperative", "peers", "operators")
COLUMNS = ("latency", "export", "memory", "nodes", "vs_eager")
EAGER_COLUMNS = ("vs_eager", "seconds", "nodes")
SESSIONS = 4  # each lays its buffers out differently, which alone can move a time by 30%
ROUNDS, ROUND_SECONDS = 4, 0.05


def built(build: Callable[[], Case]) -> Case:
    quieten()
    torch.manual_seed(0)
    return build()


def export_cost(build: Callable[[], Case], ours: dict[str, Any] | None, path: Path) -> list[float]:
    """CPU seconds to export and save, peak memory, and nodes. `ours` is None for stock."""
    export = torch.onnx.export if ours is None else functools.partial(onnxscript_ops.export, **ours)
    case = built(build)
    export(Function(torch.relu), (torch.ones(2),), verbose=False)  # imports are not counted
    start = time.process_time()
    program = export(case.model, case.args, dynamic_shapes=case.dynamic_shapes, verbose=False)
    program.save(path)
    seconds = time.process_time() - start
    nodes = sum(node.op_type != "Constant" for node in program.model.graph.all_nodes())
    return [seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, max(1, nodes)]


def check(build: Callable[[], Case], path: Path, provider: str) -> None:
    built(build).check(load(str(path), threads=4, provider=provider))  # some kernels race


def latencies(build: Callable[[], Case], paths: list[Path], provider: str) -> list[float]:
    """The best time for one call of each graph, and then of PyTorch eager, measured in turns."""
    case = built(build)
    torch.set_grad_enabled(False)
    sessions = [load(str(path), provider=provider) for path in paths]
    runs: list[Any] = [one_call(session, feed(session, case.args)) for session in sessions]
    runs.append(functools.partial(case.model, *case.args))
    clock = time.process_time if provider == "CPU" else time.perf_counter
    best = [float("inf")] * len(runs)
    for _ in range(ROUNDS):
        for index, run in enumerate(runs):
            calls, start = 0, clock()
            while (elapsed := clock() - start) < ROUND_SECONDS:
                run()
                calls += 1
            best[index] = min(best[index], elapsed / calls)
    return best


def gains(build: Callable[[], Case], ours: dict[str, Any], provider: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "stock.onnx"), Path(folder, "ours.onnx")]
        stock_cost = apart(export_cost, build, None, paths[0])
        our_cost = apart(export_cost, build, ours, paths[1])
        apart(check, build, paths[1], provider)
        trials = [apart(latencies, build, paths, provider) for _ in range(SESSIONS)]
    stock, graph, eager = map(min, zip(*trials))
    return [stock / graph, *(a / b for a, b in zip(stock_cost, our_cost)), eager / graph]


def beside_eager(build: Callable[[], Case], ours: dict[str, Any], provider: str) -> list[float]:
    """For code that stock cannot export: the gain over eager, the export's seconds, and nodes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ours.onnx")
        seconds, _, nodes = apart(export_cost, build, ours, path)
        apart(check, build, path, provider)
        trials = [apart(latencies, build, [path], provider) for _ in range(SESSIONS)]
    graph, eager = map(min, zip(*trials))
    return [eager / graph, seconds, nodes]


def beside_peers(only: str) -> bool:
    """Print the rows of benchmarks/peers.py. Returns whether all could be measured."""
    peers, measured = importlib.import_module("benchmarks.peers"), True
    print("peers", "gain", sep="\t")
    for name, peer in vars(peers).items():
        if name.startswith("peer_") and re.search(only, name[5:]):
            try:
                for label, gain in apart(peers.rows, peer):
                    print(label, f"{gain:.2f}", sep="\t", flush=True)
            except Exception as error:
                measured = False
                print(name[5:], "failed", " ".join(str(error).split())[:200], sep="\t", flush=True)
    return measured


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("group", nargs="?", choices=GROUPS, help="default: all")
    parser.add_argument("--only", default="", help="a regular expression on the case's name")
    parser.add_argument("--opset", type=int, help="for our graph; stock's stays at its default")
    parser.add_argument("--provider", default="CPU", help="such as CUDA; eager stays on the CPU")
    parser.add_argument("--target", default="onnxruntime", help="for our graph")
    options = parser.parse_args()
    ours = {"opset_version": options.opset, "target": options.target}

    failed = False
    for group in [options.group] if options.group else GROUPS:
        if group == "peers":
            failed |= not beside_peers(options.only)
            continue
        if group == "operators":
            operators.report(options.only)
            continue
        is_imperative = group == "imperative"
        measure, columns = (beside_eager, EAGER_COLUMNS) if is_imperative else (gains, COLUMNS)
        print(group, *columns, sep="\t")
        rows = []
        for name, build in vars(importlib.import_module(f"benchmarks.cases.{group}")).items():
            if not name.startswith("case_") or not re.search(options.only, name[5:]):
                continue
            try:
                rows.append(measure(build, ours, options.provider))
                print(name[5:], *(f"{gain:.2f}" for gain in rows[-1]), sep="\t", flush=True)
            except Exception as error:
                failed = True
                print(name[5:], "failed", " ".join(str(error).split())[:200], sep="\t", flush=True)
        for label, summary in (("# worst", min), ("# geomean", statistics.geometric_mean)):
            ratios = list(zip(*rows))[: 1 if is_imperative else None]
            print(label, *(f"{summary(column):.2f}" for column in ratios), sep="\t")
    sys.exit(failed)


if __name__ == "__main__":
    main()
