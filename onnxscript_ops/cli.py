"""The command line. The exit status is 0 if all agrees, 1 if it differs, 2 if it could not run."""

from __future__ import annotations

import argparse
import contextlib
import os
import pathlib
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript_ops import pretrained, registry, runtimes, targets
from onnxscript_ops.errors import ExportError
from onnxscript_ops.exporter import saving
from onnxscript_ops.exporter.pipeline import export
from onnxscript_ops.exporter.support import unsupported
from onnxscript_ops.precision.goal import PRECISIONS
from onnxscript_ops.precision.report import PrecisionReport
from onnxscript_ops.verifier import InputError, Report, VerificationError, compare, verify
from onnxscript_ops.verifier.errors import one_line
from onnxscript_ops.verifier.inputs import saved
from onnxscript_ops.verifier.onnx_graph import loading
from onnxscript_ops.verifier.reporting import writing

Add = Callable[..., object]
AGREES, DIFFERS, COULD_NOT_RUN, INTERRUPTED = 0, 1, 2, 130
_PROGRAM: dict[str, Any] = {
    "metavar": "model.pt2",
    "help": "from torch.export.save; load only one you trust",
}
_CHECKPOINT_FILES = ("config.json", "pytorch_model.bin")
_SOURCE_HELP = "a name on the hub, a checkpoint's folder, or a .pt2 file (load only one you trust)"


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return options.command(options)
    except (VerificationError, pretrained.MismatchError) as error:
        _show(str(error))
        return DIFFERS
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # Python would exit with 1, which means "differs"
        if options.traceback:
            traceback.print_exc()
        known = isinstance(error, (InputError, ExportError, runtimes.UnavailableError, OSError))
        unexpected = f"{type(error).__name__}: {one_line(error)}; --traceback shows where."
        print(f"error: {error if known else unexpected}", file=sys.stderr)
        return COULD_NOT_RUN


def _is_checkpoint(options: argparse.Namespace, destination: str | None) -> bool:
    """Whether NAME is a checkpoint or a program. The options of the other kind are refused."""
    name = pathlib.Path(options.program)
    is_checkpoint = name.is_dir() or not (name.exists() or name.suffix == ".pt2")
    if is_checkpoint and not name.exists() and str(destination).endswith(".onnx"):
        raise InputError(
            f"{name} is not a file. If it is a checkpoint, name a folder in place of {destination}."
        )
    if name.is_file() and (name.suffix == ".safetensors" or name.name in _CHECKPOINT_FILES):
        raise InputError(f"{name} is one file of a checkpoint: name its folder, {name.parent}.")
    kinds = "a checkpoint", "a .pt2 file"
    own, other = kinds if is_checkpoint else kinds[::-1]
    for action in options.only_for[other]:
        if getattr(options, action.dest) != action.default:
            raise InputError(f"{action.option_strings[0]} is for {other}, and not for {own}.")
    return is_checkpoint


def _checkpoint(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, name) for name in ("task", "revision", "trust_remote_code")}
    samples = list(map(pathlib.Path, options.samples or ()))
    return given | {"samples": samples, "verbose": options.progress}


def _export(options: argparse.Namespace) -> int:
    if _is_checkpoint(options, options.output):
        summary = pretrained.export_pretrained(
            options.program,
            options.output,
            precision=options.precision or "float32",
            tolerance=options.tolerance,
            layout=options.layout,
            target=options.target,
            opset_version=options.opset,
            **_checkpoint(options),
        )
        _show(f"{summary}\nWrote {options.output}, which agrees with PyTorch.")
        return AGREES
    precision, *others = options.precision or [None]
    if others:
        raise InputError("A .pt2 file gives one graph, so it takes one --precision.")
    sources = [options.program, *(options.samples or ())]
    _check_destinations([options.output], sources)
    writing.check_not_among(f"{saving.destination_of(options.output)}.data", sources)
    axes: dict[str, dict[int, str]] = {}
    for name, axis, label in options.axis_name:
        axes.setdefault(name, {})[axis] = label
    captured = saved.read_program(options.program)
    calls = [saved.arguments(captured, file) for file in options.samples or ()]
    program = export(
        captured,
        (),
        options.output,
        opset_version=options.opset,
        target=options.target or targets.DEFAULT_TARGET,
        precision=precision,
        samples=[(*args, kwargs) for args, kwargs in calls] or None,
        tolerance=options.tolerance,
        input_names=options.input_names,
        output_names=options.output_names,
        dynamic_axes=axes or None,
        optimize=options.optimize,
        verify=options.verify,
        external_data=options.external_data,
        export_params=options.export_params,
        keep_initializers_as_inputs=options.keep_initializers_as_inputs,
        metadata=options.metadata,
        state=options.state,
        verbose=options.progress,
    )
    if (narrowed := PrecisionReport.stored_in(program.model)) and not options.progress:
        _show(str(narrowed))
    _show(f"Wrote {options.output}{', which agrees with PyTorch' * options.verify}.")
    return AGREES


def _verify(options: argparse.Namespace) -> int:
    if _is_checkpoint(options, options.model):
        if options.model is None:
            raise InputError(f"{options.program} is not a file: for a checkpoint, add its export.")
        summary = pretrained.verify_pretrained(
            options.program, options.model, **_checkpoint(options)
        )
        _show(
            f"{summary}\n{options.model} {'agrees with' if summary.ok else 'differs from'} PyTorch."
        )
        return AGREES if summary.ok else DIFFERS
    _check_reports(options, [options.program, options.inputs])
    if options.model and (options.opset or options.target != targets.DEFAULT_TARGET):
        raise InputError("--opset and --target are for exporting: leave them or the ONNX file out.")
    captured = saved.read_program(options.program)
    args, kwargs = saved.arguments(captured, options.inputs) if options.inputs else (None, None)
    if options.model:
        program = saved.pair(captured, options.model)
    else:
        program = export(
            captured,
            opset_version=options.opset,
            target=options.target,
            state=options.state,
            verbose=options.progress,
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
    """Refuse a destination that cannot be written, or is a source, before the long work."""
    taken = list(filter(None, sources))
    for name in filter(None, destinations):
        path = pathlib.Path(name).resolve()
        writing.check_not_among(name, taken)
        if path.is_dir() or not path.parent.is_dir():
            reason = "it is a folder" if path.is_dir() else "its folder does not exist"
            raise InputError(f"Cannot write {name}: {reason}.")
        taken.append(name)


def _show(text: str) -> None:
    """Print the text. A closed pipe or an ASCII terminal must not change the exit status."""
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
        description="Export PyTorch models to ONNX, and find the operator that goes wrong.",
        epilog="Exit status: 0 agrees, 1 differs, 2 could not run.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__[1:], help=summary, description=summary)
        sub.set_defaults(command=function)
        sub.add_argument("--traceback", action="store_true", help="show where an error arose")
        return sub

    _add_export(command(_export, "write a checkpoint or a program as ONNX"))
    _add_verify(command(_verify, "check an export against PyTorch"))
    _add_compare(command(_compare, "check an ONNX file on one runtime against another"))
    ops = command(_ops, "list what is supported, or what a program needs that is not")
    ops.add_argument("program", nargs="?", **_PROGRAM)
    _add_target(ops.add_argument)
    return parser


def _add_export(parser: argparse.ArgumentParser) -> None:
    add: Add = parser.add_argument
    add("program", metavar="NAME", help=_SOURCE_HELP)
    add("-o", "--output", required=True, metavar="OUT", help="a folder; for a .pt2, an .onnx file")
    _add_target(add)
    _add_progress(parser)
    add("--verify", action="store_true", help="write only what agrees; a checkpoint always is")
    add(
        "--precision",
        nargs="+",
        choices=PRECISIONS,
        help="narrow as much as the tolerance allows; a checkpoint may take several",
    )
    add("--tolerance", type=float, help="each output's relative error; default: by precision")
    _add_samples(add, "; for a .pt2 file, .npz, .npy or .pt")
    parser.set_defaults(target=None)  # a layout may have a default of its own
    add = _only_for(parser, "a checkpoint")
    add(
        "--layout",
        choices=pretrained.LAYOUTS,
        default="hub",
        help="for Transformers.js and fastembed (the default), or for onnxruntime-genai",
    )
    _add_checkpoint(add)
    add = _only_for(parser, "a .pt2 file")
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
    add("--keep-initializers-as-inputs", action="store_true", help="let a caller override weights")
    _add_state(add)
    for name, effect in [
        ("optimize", "leave the graph as it was translated"),
        ("external-data", "keep the weights in the .onnx file, if they fit"),
        ("export-params", "make the weights inputs, and store none"),
        ("metadata", "leave out operator names, module paths and source lines"),
    ]:
        add(f"--no-{name}", dest=name.replace("-", "_"), action="store_false", help=effect)


def _add_verify(parser: argparse.ArgumentParser) -> None:
    add: Add = parser.add_argument
    add("program", metavar="NAME", help=_SOURCE_HELP)
    add("model", nargs="?", metavar="OUT", help="what export wrote; default: export a .pt2 now")
    _add_progress(parser)
    add = _only_for(parser, "a checkpoint")
    _add_samples(add)
    _add_checkpoint(add)
    add = _only_for(parser, "a .pt2 file")
    add("--inputs", metavar="FILE", help=".npz, .npy or .pt; default: the program's examples")
    add("--no-other-sizes", dest="other_sizes", action="store_false", help="try only these inputs")
    _add_state(add)
    _add_target(add)
    _add_checking(add)


def _only_for(parser: argparse.ArgumentParser, kind: str) -> Add:
    """Adds options under a heading, and lists them for `_is_checkpoint`."""
    group = parser.add_argument_group(f"for {kind}")
    actions: list[argparse.Action] = []
    parser.set_defaults(only_for=(parser.get_default("only_for") or {}) | {kind: actions})
    return lambda *names, **settings: actions.append(group.add_argument(*names, **settings))


def _add_state(add: Add) -> None:
    effect = "state=False: export the first call of a program whose writes change its later ones"
    add("--no-state", dest="state", action="store_const", const=False, help=effect)


def _add_samples(add: Add, more: str = "") -> None:
    kinds = ".txt with a text on each line, pictures, .wav, or folders of those"
    add("--samples", nargs="+", metavar="PATH", help=f"inputs like the real ones: {kinds}{more}")


def _add_checkpoint(add: Add) -> None:
    add("--task", help="such as feature-extraction; default: that of the checkpoint's own class")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true", help="let the repository's Python code run")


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
    _add_checking(add)
    _add_progress(parser)


def _add_target(add: Add) -> None:
    add("--opset", "--opset-version", type=int, help=f"default: {targets.DEFAULT_OPSET}")
    add("--target", choices=list(targets.TARGETS), default=targets.DEFAULT_TARGET)


def _add_checking(add: Add) -> None:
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


def _add_progress(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="default: on a terminal"
    )
