"""How fast and how exact `verify` is on pretrained models.

    python -m benchmarks.verify speed             time against the export's, sound and with a fault
    python -m benchmarks.verify alarms            sound exports must be reported as sound
    python -m benchmarks.verify planted           faults planted at random must be named exactly

Times are CPU seconds, those of the runtime's own process included.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch

import onnxscript_ops
from benchmarks.cases import models
from onnxscript_ops.verifier import Report, verify

EXPORTERS: dict[str, Any] = {"ours": onnxscript_ops.export, "stock": torch.onnx.export}
PLANTED_IN = ["minilm", "distilgpt2", "t5_small", "resnet50", "dinov2_small"]
MISTAKEN_FOR = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Add",
    "Div": "Mul",
    "Relu": "Abs",
    "Tanh": "Sigmoid",
    "Sigmoid": "Tanh",
    "Erf": "Tanh",
    "Sqrt": "Abs",
    "Softmax": "LogSoftmax",
    "ReduceMean": "ReduceSum",
}


def cases() -> dict[str, Callable[[], Any]]:
    return {n.removeprefix("case_"): f for n, f in vars(models).items() if n.startswith("case_")}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    before = sum(os.times()[:4])
    result = work()
    return result, sum(os.times()[:4]) - before


def export(case: Any, exporter: str) -> torch.onnx.ONNXProgram:
    shapes = case.dynamic_shapes
    return EXPORTERS[exporter](case.model, case.args, dynamic_shapes=shapes, verbose=False)


def noted_op(node: ir.Node) -> str:
    """The operator that the exporter says a node is part of."""
    stock = node.metadata_props.get("pkg.torch.onnx.fx_node", "").partition("target=torch.ops.")[2]
    return node.metadata_props.get("aten_op") or stock.partition("]")[0]


@contextlib.contextmanager
def planted(model: ir.Model, rng: random.Random) -> Iterator[tuple[ir.Node, str]]:
    """One float node goes wrong for a while: another operator, or its result scaled or shifted."""
    node = rng.choice(
        [n for n in model.graph if noted_op(n) and n.outputs[0].dtype == ir.DataType.FLOAT]
    )
    kinds = ["scaled by 1.01", "shifted by 0.05", "negated"]
    kind = rng.choice(kinds + ["mistaken"] * 3 * (node.op_type in MISTAKEN_FOR))
    if kind == "mistaken":
        op_type, node.op_type = node.op_type, MISTAKEN_FOR[node.op_type]
        yield node, f"{op_type} as {node.op_type}"
        node.op_type = op_type
        return
    op_type, number = [("Mul", 1.01), ("Add", 0.05), ("Mul", -1.0)][kinds.index(kind)]
    # A copy does the node's work, and the node, which keeps its notes and its name, spoils it.
    honest = ir.node(
        node.op_type, node.inputs, dict(node.attributes), num_outputs=len(node.outputs)
    )
    amount = ir.node("Constant", [], {"value_float": number})
    for position, value in enumerate((*honest.outputs, *amount.outputs)):
        value.name = f"planted_{position}"
    honest.metadata_props.update(
        {k: v for k, v in node.metadata_props.items() if k != "fx_outputs"}
    )
    spoiler = ir.node(op_type, [honest.outputs[0], amount.outputs[0]], name=node.name)
    spoiler.metadata_props.update(node.metadata_props)
    spoiler.outputs[0].name = node.outputs[0].name
    spoiler.outputs[0].type, spoiler.outputs[0].shape = node.outputs[0].type, node.outputs[0].shape
    inputs = node.inputs
    model.graph.insert_after(node, [honest, amount, spoiler])
    replacements = [spoiler.outputs[0], *honest.outputs[1:]]
    ir.convenience.replace_all_uses_with(node.outputs, replacements, replace_graph_outputs=True)
    model.graph.remove(node, safe=True)
    yield node, f"{node.op_type} {kind}"
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
    model.graph.insert_after(spoiler, node)
    ir.convenience.replace_all_uses_with(replacements, node.outputs, replace_graph_outputs=True)
    model.graph.remove([honest, amount, spoiler], safe=True)


def names_exactly(report: Report, node: ir.Node) -> bool:
    """One culprit, with the right operator, the planted node, and the blame on the translation."""
    found = [(c.op, c.blame, node.name in [n.name for n in c.nodes]) for c in report.culprits]
    return found == [(noted_op(node), "translation", True)]


def speed(options: argparse.Namespace) -> bool:
    rng, passed = random.Random(options.seed), True
    for name in options.models or ["minilm"]:
        case = cases()[name]()
        program = export(case, options.exporter)  # pays the one-time costs
        rows = []
        for _ in range(3):
            program, exporting = timed(lambda: export(case, options.exporter))  # noqa: B023
            sound, checking = timed(lambda: verify(program, case.args))  # noqa: B023
            with planted(program.model, rng):
                faulty, finding = timed(lambda: verify(program, case.args, thorough=True))  # noqa: B023
            passed &= sound.ok and not faulty.ok
            rows.append((exporting, checking, finding))
        exporting, checking, finding = map(statistics.median, zip(*rows))
        print(
            f"{name}: export {exporting:.2f} s,"
            f" sound {checking:.2f} s ({checking / exporting:.1f}x),"
            f" with a fault {finding:.2f} s ({finding / exporting:.1f}x)"
        )
        passed &= checking < 3 * exporting and finding < 20 * exporting
    return passed


def alarms(options: argparse.Namespace) -> bool:
    passed = True
    for name in options.models or cases():
        case = cases()[name]()
        program = export(case, options.exporter)
        report, seconds = timed(lambda: verify(program, case.args, thorough=options.thorough))  # noqa: B023
        error = max(d.relative for run in report.runs for d in run.outputs.values())
        print(f"{name}: {report.headline}; {len(report.runs)} sizes, {error:.1e}, {seconds:.1f} s")
        if not report.ok or report.notes:
            print(report)
        passed &= report.ok
    return passed


def plant(options: argparse.Namespace) -> bool:
    rng, names, exact = random.Random(options.seed), options.models or PLANTED_IN, 0
    for position, name in enumerate(names):
        case = cases()[name]()
        program = export(case, options.exporter)
        for _ in range(position, options.count, len(names)):
            with planted(program.model, rng) as (node, kind):
                report = verify(program, case.args, other_sizes=False)
                if hidden := report.ok:
                    report = verify(program, case.args, other_sizes=False, thorough=True)
            named = names_exactly(report, node)
            exact += named
            remark = " (the outputs agree; needs thorough)" * hidden
            print(f"{'named ' if named else 'MISSED'} {name} {noted_op(node)}: {kind}{remark}")
            if not named:
                print(report)
    print(f"{exact} of {options.count} named exactly")
    return exact >= 0.98 * options.count


def main() -> int:
    measures = {"speed": speed, "alarms": alarms, "planted": plant}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=measures)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--exporter", choices=EXPORTERS, default="ours")
    parser.add_argument("--count", type=int, default=50, help="faults to plant")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--thorough", action="store_true", help="for alarms: check every operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    return 0 if measures[options.measure](options) else 1


if __name__ == "__main__":
    sys.exit(main())
