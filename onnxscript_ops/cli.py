"""The command line. The exit status is 0 if all agrees, 1 if it differs, 2 if it could not run."""

from __future__ import annotations

import argparse
import contextlib
import os
import pathlib
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from onnxscript_ops import registry, runtimes, targets
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import saving
from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.exporter.support import unsupported
from onnxscript_ops.verify import InputError, Report, VerificationError, compare, verify
from onnxscript_ops.verify.errors import one_line
from onnxscript_ops.verify.inputs import saved
from onnxscript_ops.verify.onnx_graph import loading
from onnxscript_ops.verify.reporting import writing

AGREES, DIFFERS, COULD_NOT_RUN, INTERRUPTED = 0, 1, 2, 130
_PROGRAM: dict[str, Any] = {
    "metavar": "model.pt2",
    "help": "from torch.export.save; load only one you trust",
}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.command(options)
    except VerificationError as error:
        _show(str(error))
        return DIFFERS
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python's own status for it is 1, which would read as a verdict
        if options.traceback:
            traceback.print_exc()
        known = isinstance(error, (InputError, ExportError, runtimes.UnavailableError, OSError))
        unexpected = f"{type(error).__name__}: {one_line(error)}; --traceback shows where."
        print(f"error: {error if known else unexpected}", file=sys.stderr)
        return COULD_NOT_RUN


def _export(options: argparse.Namespace) -> int:
    _check_destinations([options.output], [options.program])
    writing.check_not_among(f"{saving.destination_of(options.output)}.data", [options.program])
    axes: dict[str, dict[int, str]] = {}
    for name, axis, label in options.axis_name:
        axes.setdefault(name, {})[axis] = label
    export(
        saved.read_program(options.program),
        (),
        options.output,
        opset_version=options.opset,
        target=options.target,
        input_names=options.input_names,
        output_names=options.output_names,
        dynamic_axes=axes or None,
        optimize=options.optimize,
        verify=options.verify,
        external_data=options.external_data,
        export_params=options.export_params,
        keep_initializers_as_inputs=options.keep_initializers_as_inputs,
        metadata=options.metadata,
        verbose=options.progress,
    )
    _show(f"Wrote {options.output}{', which agrees with PyTorch' * options.verify}.")
    return AGREES


def _verify(options: argparse.Namespace) -> int:
    _check_reports(options, [options.program, options.inputs])
    if options.model and (options.opset or options.target != targets.DEFAULT_TARGET):
        raise InputError("--opset and --target are for exporting: leave them or the ONNX file out.")
    captured = saved.read_program(options.program)
    args, kwargs = saved.arguments(captured, options.inputs) if options.inputs else (None, None)
    if options.model:
        program = saved.pair(captured, options.model)
    else:
        program = export(
            captured, opset_version=options.opset, target=options.target, verbose=options.progress
        )
    report = verify(program, args, kwargs, other_sizes=options.other_sizes, **_checking(options))
    return _deliver(report, options)


def _compare(options: argparse.Namespace) -> int:
    _check_reports(options, [options.inputs])
    report = compare(
        options.model,
        options.inputs,
        against=options.against,
        seed=options.seed,
        sizes=dict(options.size),
        **_checking(options),
    )
    return _deliver(report, options)


def _ops(options: argparse.Namespace) -> int:
    if options.program is None:
        names = [str(op) for op in registry.registered()]
        _show("\n".join(names))
        others = "Others are served by PyTorch's decompositions; `ops model.pt2` checks a model."
        print(f"{len(names)} overloads have a translation. {others}", file=sys.stderr)
        return AGREES
    refused = unsupported(saved.read_program(options.program), options.opset, options.target)
    _show("\n".join(map(str, refused)) or f"Every operator in {options.program} is supported.")
    return DIFFERS if refused else AGREES


def _checking(options: argparse.Namespace) -> dict[str, Any]:
    names = ("runtime", "rtol", "atol", "thorough", "threads", "timeout", "progress")
    return {name: getattr(options, name) for name in names}


def _deliver(report: Report, options: argparse.Namespace) -> int:
    _show(report.to_json() if options.json == "-" else str(report))
    if options.html:
        report.save_html(options.html)
    if options.json not in (None, "-"):
        writing.write_text(options.json, report.to_json() + "\n")
    if options.reproducer and report.culprits:
        try:
            report.save_reproducer(options.reproducer, weights=options.weights)
            print(f"Wrote a reproducer of fault 1 to {options.reproducer}.", file=sys.stderr)
        except InputError as error:  # the verdict stands
            print(f"No reproducer was written. {error}", file=sys.stderr)
    return AGREES if report.ok else DIFFERS


def _check_reports(options: argparse.Namespace, sources: list[str | None]) -> None:
    json = None if options.json == "-" else options.json
    if options.model and (json or options.html):
        sources = [*sources, *map(str, loading.files_of(options.model))]
    _check_destinations([json, options.html], sources)
    if options.reproducer:
        writing.check_new_folder(pathlib.Path(options.reproducer))
    elif options.weights:
        raise InputError("--weights is for a reproducer: add --reproducer FOLDER.")


def _check_destinations(destinations: list[str | None], sources: list[str | None]) -> None:
    """Before the long work, and so that no result replaces what it was made from."""
    taken = list(filter(None, sources))
    for name in filter(None, destinations):
        path = pathlib.Path(name).resolve()
        writing.check_not_among(name, taken)
        if path.is_dir() or not path.parent.is_dir():
            reason = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise InputError(f"Cannot write {name}: {reason}.")
        taken.append(name)


def _show(text: str) -> None:
    """A reader that leaves early, as `head` does, or an ASCII terminal, changes no verdict."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _size(text: str) -> tuple[str, list[int]]:
    name, _, value = text.rpartition("=")
    numbers = value.replace(",", "x").split("x")
    if not name or not all(number.isdecimal() for number in numbers):
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=2 or image=1x3x224x224")
    return name, [int(number) for number in numbers]


def _axis_name(text: str) -> tuple[str, int, str]:
    place, _, label = text.rpartition("=")
    name, _, axis = place.rpartition(":")
    if not (name and label and axis.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like image:0=batch")
    return name, int(axis), label


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxscript-ops",
        description="Export PyTorch programs to ONNX, and find the operator that goes wrong.",
        epilog="Exit status: 0 agrees, 1 differs, 2 could not run.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__[1:], help=summary, description=summary)
        sub.set_defaults(command=function)
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        return sub

    _add_export(command(_export, "write a program as ONNX"))
    _add_verify(command(_verify, "check an export against PyTorch"))
    _add_compare(command(_compare, "check an ONNX file on one runtime against another"))
    ops = command(_ops, "list what is supported, or what a program needs that is not")
    ops.add_argument("program", nargs="?", **_PROGRAM)
    _add_target(ops)
    return parser


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", **_PROGRAM)
    add("-o", "--output", required=True, metavar="model.onnx")
    _add_target(parser)
    add("--input-names", nargs="+", metavar="NAME")
    add("--output-names", nargs="+", metavar="NAME")
    add(
        "--axis-name",
        type=_axis_name,
        action="append",
        default=[],
        metavar="INPUT:AXIS=NAME",
        help="name a dynamic axis; may be repeated",
    )
    add("--verify", action="store_true", help="write the model only if it agrees with PyTorch")
    add("--keep-initializers-as-inputs", action="store_true", help="let a caller override weights")
    for name, effect in [
        ("optimize", "leave the graph as it was translated"),
        ("external-data", "keep the weights in the .onnx file, if they fit"),
        ("export-params", "make the weights inputs, and store none"),
        ("metadata", "leave out operator names, module paths and source lines"),
    ]:
        add(f"--no-{name}", dest=name.replace("-", "_"), action="store_false", help=effect)
    _add_progress(parser)


def _add_verify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", **_PROGRAM)
    add("model", nargs="?", metavar="model.onnx", help="default: export the program now")
    add("--inputs", metavar="FILE", help=".npz, .npy or .pt; default: the program's examples")
    add("--no-other-sizes", dest="other_sizes", action="store_false", help="try only these inputs")
    _add_target(parser)
    _add_checking(parser)


def _add_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="model.onnx")
    add("--against", metavar="RUNTIME", help="the baseline, run unoptimized; default: --runtime")
    add("--inputs", metavar="FILE", help=".npz, .npy or .pt; default: generated")
    add("--seed", type=int, default=0, help="for generated inputs (default: 0)")
    add(
        "--size",
        type=_size,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="for generated inputs: batch=2, or image=1x3x224x224; may be repeated (default: 3)",
    )
    _add_checking(parser)


def _add_target(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--opset", "--opset-version", type=int, help=f"default: {targets.DEFAULT_OPSET}")
    add("--target", choices=list(targets.TARGETS), default=targets.DEFAULT_TARGET)


def _add_checking(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--runtime",
        default="onnxruntime",
        help="onnxruntime[:PROVIDER][@ENVIRONMENT], openvino[:DEVICE][@ENVIRONMENT], "
        "web[@FOLDER] or reference",
    )
    add("--rtol", type=float, help="default: by dtype")
    add("--atol", type=float, help="default: rtol times the tensor's typical magnitude")
    add("--thorough", action="store_true", help="check every operator even if the outputs agree")
    add("--threads", type=int, default=2, help="the runtime's (default: 2)")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for a hang (default: 120)")
    add("--json", metavar="FILE", help="save the report as JSON; - prints it")
    add("--html", metavar="FILE", help="save the report as a page")
    add("--reproducer", metavar="FOLDER", help="save the first fault for a bug report")
    add("--weights", action="store_true", help="put the real weights in the reproducer")
    _add_progress(parser)


def _add_progress(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal"
    )
