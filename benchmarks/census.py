"""Export every operator of PyTorch's OpInfo database, and count what comes out right.

    python -m benchmarks.census                          every suite, with both exporters
    python -m benchmarks.census float32 edge --stride 5  two suites, every fifth operator
    python -m benchmarks.census int64 --exporter ours --only 'div|remainder' --seed 3

A cell is one operator in one suite: up to six of its samples, exported as one graph. It is right
if every output has PyTorch's shape, dtype and values. Only the exporters' public API is used.
Each cell that is not right is printed as it is found, and a table of the totals at the end.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import multiprocessing
import os
import random
import re
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch
import tqdm
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo import core
from torch.utils import _pytree as pytree

import onnxscript_ops
from benchmarks.case import Function, apart, load, quieten
from benchmarks.verdicts import axes_that_vary, build_stock_registry_once

EXPORTERS: dict[str, Any] = {"stock": torch.onnx.export, "ours": onnxscript_ops.export}
DTYPES = "float32 float64 float16 bfloat16 int64 int32 uint8 bool complex64".split()
#: Beside the dtypes, float32 with each axis that PyTorch lets vary required to stay dynamic, and
#: run at another size too; and with NaN, infinities, ties and extremes.
SUITES = [*DTYPES, "dynamic", "edge"]
SAMPLES_PER_CELL, SECONDS_PER_CELL = 6, 120
TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
EDGE_VALUES = [torch.nan, torch.inf, -torch.inf, 0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -3.0]
EDGE_VALUES += [1e-6, -1e-6, 30.0, -30.0, 100.0, -100.0, 1e20]
ALONG_AN_AXIS = """sort argsort softmax log_softmax logsumexp logcumsumexp cumsum cumprod cummax
cummin median nanmedian aminmax max min""".split()
#: Their factors are unique only up to sign or order, so that comparing elements says nothing.
NOT_UNIQUE = re.compile(r"(linalg\.(svd|eig|eigh|eigvals)|svd|svd_lowrank|pca_lowrank)$")
UNINITIALISED = re.compile(r"empty|resize_")

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Verdict(NamedTuple):
    status: str  # right, refused, differs, fails (to load or run), or "" if PyTorch cannot either
    detail: str = ""


class Batch(torch.nn.Module):
    """Several calls of one operator, with all their tensors as the graph's inputs."""

    def __init__(self, op: Callable[..., Any], calls: list[Call]) -> None:
        super().__init__()
        leaves, spec = pytree.tree_flatten(calls, lambda x: isinstance(x, torch.Size))
        given = [x.detach().resolve_conj().resolve_neg() for x in leaves if torch.is_tensor(x)]

        def run(*inputs: torch.Tensor) -> list[Any]:
            supply = iter(inputs)
            rebuilt = spec.unflatten([next(supply) if torch.is_tensor(x) else x for x in leaves])
            return [op(*args, **kwargs) for args, kwargs in rebuilt]

        # Closures, so that no exporter takes the samples for the module's own tensors.
        self.run, self.inputs = run, lambda: tuple(x.contiguous().clone() for x in given)
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return [x for x in pytree.tree_leaves(self.run(*inputs)) if torch.is_tensor(x)]

    def expected(self) -> list[torch.Tensor]:
        with torch.no_grad():
            return as_reals(self(*self.inputs()))


def as_reals(results: Any) -> list[torch.Tensor]:
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


def dtype_of(suite: str) -> torch.dtype:
    return getattr(torch, suite) if suite in DTYPES else torch.float32


def edge_calls(info: core.OpInfo) -> list[Call]:
    values = torch.tensor(EDGE_VALUES)
    left, right = torch.cartesian_prod(values, values).unbind(1)
    if isinstance(info, core.BinaryUfuncInfo):
        return [((left, right), {})]
    if isinstance(info, core.UnaryUfuncInfo):
        sample = next(iter(info.sample_inputs("cpu", torch.float32)))
        return [((values, *sample.args), sample.kwargs)]
    if isinstance(info, core.ReductionOpInfo) or info.name in ALONG_AN_AXIS:
        return [((torch.stack([left, torch.full_like(left, 2.0), right], 1),), {"dim": 1})]
    return []


def chosen_calls(info: core.OpInfo, suite: str, seed: int) -> list[Call]:
    def is_usable(call: Call) -> bool:
        try:
            results = Batch(info.op, [call]).expected()
        except Exception:
            return False
        return bool(results) and all(x.layout == torch.strided for x in results)

    if suite == "edge":
        calls = edge_calls(info)
    else:
        torch.manual_seed(seed)  # `sample_inputs` would seed each sample anew
        samples = info.sample_inputs_func(info, "cpu", dtype_of(suite), False)
        calls = [((s.input, *s.args), s.kwargs) for s in itertools.islice(samples, 400)]
        random.Random(seed).shuffle(calls)
    return list(itertools.islice(filter(is_usable, calls), SAMPLES_PER_CELL))


def cropped(op: Callable[..., Any], call: Call) -> Call:
    """The call with each axis one shorter, as far as PyTorch still gives results of those ranks."""

    def ranks(call: Call) -> list[int] | None:
        try:
            return [x.ndim for x in Batch(op, [call]).expected()]
        except Exception:
            return None

    def without_one(size: int, axis: int | None) -> Call:
        def crop(x: torch.Tensor) -> torch.Tensor:
            is_chosen = (n == size and axis in (None, a) for a, n in enumerate(x.shape, -x.ndim))
            return x[tuple(slice(-1 if chosen else None) for chosen in is_chosen)]

        return pytree.tree_map_only(torch.Tensor, crop, call, lambda x: isinstance(x, torch.Size))

    wanted, shapes = ranks(call), [x.shape for x in Batch(op, [call]).inputs()]
    axes = {(n, axis) for shape in shapes for axis, n in enumerate(shape, -len(shape)) if n > 2}
    for size in sorted({n for n, _ in axes}):  # upwards, so that no axis is cropped twice
        for axis in (None, *sorted(axis for n, axis in axes if n == size)):
            if ranks(smaller := without_one(size, axis)) == wanted:
                call = smaller
    return call


def is_random(batch: Batch) -> bool:
    first, *others = ([x.double().nan_to_num() for x in batch.expected()] for _ in range(4))
    return not all(all(map(torch.equal, first, again)) for again in others)


def mismatch(actual: torch.Tensor, expected: torch.Tensor, atol: float | None) -> int:
    """How many elements differ. By default `atol` follows the dtype and the result's size."""
    if not expected.is_floating_point():
        return int((actual != expected).sum())
    rtol = TOLERANCE.get(expected.dtype, 0.0)
    actual, expected = actual.double(), expected.double()
    size = max(1.0, expected.nan_to_num(0, 0, 0).square().mean().sqrt().item())
    close = torch.isclose(actual, expected, rtol, atol or rtol * size, equal_nan=True)
    return int((~close).sum())


def judge(
    batches: list[Batch], shapes: Any, exporter: str, has_values: bool, atol: float | None
) -> Verdict:
    """The first is exported, and the graph is run on each."""
    batch, status = batches[0], "refused"
    expected = [x for each in batches for x in each.expected()]
    try:
        exported = EXPORTERS[exporter](batch, batch.inputs(), dynamic_shapes=shapes, verbose=False)
        status = "fails"
        program = torch.onnx.ONNXProgram(exported.model, None)
        program.initialize_inference_session(load)
        actual = [x.clone() for each in batches for x in program(*each.inputs())]
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        return Verdict(status, " ".join(f"{type(error).__name__}: {error}".split())[:200])
    forms = [[(x.dtype, list(x.shape)) for x in side] for side in (actual, expected)]
    if forms[0] != forms[1]:
        return Verdict("differs", f"{forms[0]}, expected {forms[1]}"[:200])
    if has_values and (count := sum(mismatch(*pair, atol) for pair in zip(actual, expected))):
        return Verdict("differs", f"{count} elements")
    return Verdict("right")


def can_be_captured(batch: Batch) -> bool:
    try:
        torch.export.export(batch, batch.inputs())
    except Exception:
        return False
    return True


def cell(position: int, suite: str, exporter: str, seed: int) -> Verdict:
    info = database.op_db[position]

    def attempt(calls: list[Call]) -> Verdict:
        batch = Batch(info.op, calls)
        batches, shapes = [batch], None
        if suite == "dynamic":
            batches.insert(0, Batch(info.op, [cropped(info.op, call) for call in calls]))
            shapes = (tuple(map(axes_that_vary, zip(*(each.inputs() for each in batches)))),)
            if not any(shapes[0]):
                return Verdict("")
        has_values = not (UNINITIALISED.search(info.name) or any(map(is_random, batches)))
        verdict = judge(batches, shapes, exporter, has_values, 1e-6 if suite == "edge" else None)
        counts = verdict.status == "right" or can_be_captured(batch)
        return verdict if counts else Verdict("")

    calls = chosen_calls(info, suite, seed)
    verdict = attempt(calls) if calls else Verdict("")
    if not verdict.status and len(calls) > 1:  # one sample must not hide the others
        verdicts = [each for call in calls if (each := attempt([call])).status]
        return min(verdicts, key=lambda each: each.status == "right", default=verdict)
    return verdict


def silent_cell(*arguments: Any) -> Verdict:
    """Takes over its process: exporters print as they please, and a hang must end."""
    signal.alarm(SECONDS_PER_CELL)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.autograd.set_multithreading_enabled(False)  # its threads can abort after a fork
    try:
        return cell(*arguments)
    except Exception:  # PyTorch cannot make or run the samples
        return Verdict("")


def isolated_cell(arguments: tuple[Any, ...]) -> Verdict:
    try:
        return apart(silent_cell, *arguments)
    except BrokenProcessPool:
        return Verdict("fails", "it crashed or hung")


def prepare(exporters: list[str]) -> None:
    """Pay the one-time costs before forking."""
    quieten()
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # not capturable
    build_stock_registry_once()
    for name in exporters:
        EXPORTERS[name](Function(torch.relu), (torch.ones(2),), verbose=False)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(SUITES)}")
    add("--exporter", action="append", choices=EXPORTERS, help="default: both")
    add("--only", default="", metavar="REGEX", help="on the operator's name")
    add("--stride", type=int, default=1, metavar="N", help="take every N-th operator")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=os.cpu_count(), help="default: one for each core")
    options = parser.parse_args()
    suites, exporters = options.suites or SUITES, options.exporter or list(EXPORTERS)
    if unknown := [suite for suite in suites if suite not in SUITES]:
        parser.error(f"there is no suite {unknown[0]}: choose from {', '.join(SUITES)}")
    if min(options.stride, options.jobs) < 1:
        parser.error("--stride and --jobs must be 1 or more")
    if "fork" not in multiprocessing.get_all_start_methods():
        parser.error("the census forks for each cell, which this system cannot do")

    operators = [
        (position, info)
        for position, info in enumerate(database.op_db)
        if re.search(options.only, info.full_name) and not NOT_UNIQUE.match(info.name)
    ][:: options.stride]
    cells = [
        (position, suite, exporter, options.seed)
        for suite, (position, info), exporter in itertools.product(suites, operators, exporters)
        if dtype_of(suite) in info.supported_dtypes("cpu")
    ]
    prepare(exporters)
    counts: dict[Any, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        verdicts = tqdm.tqdm(pool.map(isolated_cell, cells), total=len(cells), disable=None)
        for (position, suite, exporter, _), verdict in zip(cells, verdicts):
            counts[suite, exporter].update(filter(None, [verdict.status]))
            if verdict.status not in ("right", ""):
                name = database.op_db[position].full_name
                tqdm.tqdm.write("\t".join([exporter, suite, name, *verdict]))

    print("\n| Suite | Exporter | Right | Share | Refused | Differs | Fails to run |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for (suite, exporter), count in counts.items():
        right, total = count["right"], count.total()
        others = " | ".join(str(count[status]) for status in ("refused", "differs", "fails"))
        share = f"{right / max(total, 1):.1%}"
        print(f"| {suite} | {exporter} | {right} of {total} | {share} | {others} |")


if __name__ == "__main__":
    main()
