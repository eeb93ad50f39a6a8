"""An ExportedProgram as an ONNX model, before any pass has run."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export.graph_signature import InputKind, OutputKind

from onnxscript_ops import torch_compat
from onnxscript_ops.capture.tracer.session import SELF_CONTAINED
from onnxscript_ops.errors import ExportError, Refusal
from onnxscript_ops.graph import Complex, Tensor, checks, constant, labels, op
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.importer import scripts
from onnxscript_ops.registry import aten
from onnxscript_ops.registry.calls import leaves
from onnxscript_ops.torch_compat import symbols
from onnxscript_ops.translation import arguments, input_sizes
from onnxscript_ops.translation.conformance import arriving, keep_to_our_sizes, leaving
from onnxscript_ops.translation.slots import Slot, values
from onnxscript_ops.translation.translator import Translator


@dataclasses.dataclass
class Translated:
    model: ir.Model
    written_inputs: list[str]


def translate(
    program: torch.export.ExportedProgram,
    builder: Builder,
    table: Mapping[Any, Callable[..., Any]] | None = None,
    *,
    just_captured: bool = False,
    checked: bool = True,
    on_node: Callable[[], Any] = lambda: None,
) -> Translated:
    translator = Translator(builder, torch_compat.fake_mode_of(program.graph), table)
    written_storages = torch_compat.written_storages(program.graph_module)
    translator.has_writes = bool(written_storages)
    translator.aliases_unknown = not just_captured and translator.has_writes

    def observe(name: str, slots: Any) -> None:
        _mark_results(name, slots)
        on_node()

    translator.observe = observe
    with scripts.recording(builder):
        builder.origin = {"aten_op": "input", "module": "", "source": "", "fx_node": ""}
        if not checked:
            checks.switch_off()
        if program.graph_module.meta.get(SELF_CONTAINED) is not None:
            keep_to_our_sizes()
        inputs, slots = _inputs(program, builder)
        specs = program.graph_signature.input_specs
        given = {x.arg.name: s for x, s in zip(specs, slots) if x.kind == InputKind.USER_INPUT}
        if translator.has_writes:
            weights = {spec.target: slot for spec, slot in zip(specs, slots) if spec.target}
            _tie_views(translator, program, weights, written_storages)
            slots = [weights.get(spec.target, slot) for spec, slot in zip(specs, slots)]
        try:
            _check_inputs(program, [*given.values()], just_captured)
        except Refusal as refusal:
            raise ExportError(
                f"The program cannot be exported: {refusal}; {refusal.way_out}."
            ) from None
        results = translator.walk(program.graph_module, slots, inline=True)
        raise_refusals(translator)
        written = [name for name, slot in given.items() if slot.root.version]
        named = []
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
            if spec.kind != OutputKind.USER_OUTPUT:
                written += [spec.target] if spec.target else []
            elif not isinstance(values(result), str | None):
                named.append((spec.arg.name or "output", result))
        builder.origin = {**builder.origin, "aten_op": "output"}
        model = assemble(builder, inputs, named)
    return Translated(model, [name for name in dict.fromkeys(written) if name in given])


def raise_refusals(translator: Translator) -> None:
    if refused := list(translator.refused.values()):
        error = translator.first_error
        raise ExportError.listing(refused) from (
            error.__cause__ if isinstance(error, Refusal) else error
        )


def _inputs(
    program: torch.export.ExportedProgram, builder: Builder
) -> tuple[list[ir.Value], list[Any]]:
    """The graph's inputs, and a slot for each placeholder."""
    inputs: list[ir.Value] = []
    slots: list[Any] = []
    stored = {**program.state_dict, **program.constants}
    tied: dict[Any, Slot] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        fake, name = node.meta.get("val"), spec.target or node.name
        if isinstance(fake, torch.Tensor) and fake.layout != torch.strided:
            raise ExportError(
                f"`{name}` is a {fake.layout} tensor, which ONNX lacks: make it dense."
            )
        try:
            if spec.kind == InputKind.USER_INPUT:
                slots.append(_user_input(node.name, fake, inputs))
            elif isinstance(contents := stored.get(spec.target or ""), torch.Tensor):
                key = identity_of_weight(contents)
                if key not in tied:
                    tied[key] = Slot(_stored(builder, contents, name, spec.kind), fake)
                slots.append(Slot(tied[key].read(), fake))
            else:
                slots.append(None)  # an effect token, or an object that no tensor operator takes
                continue
            slots[-1].call = name
        except Refusal as refusal:
            raise ExportError(
                f"`{name}` cannot be exported: {refusal}; {refusal.way_out}."
            ) from None
    return inputs, slots


def identity_of_weight(contents: torch.Tensor) -> Any:
    """A key that is equal for tied weights."""
    if torch_compat.is_fake(contents):
        return id(contents)
    return (
        contents.data_ptr(),
        contents.dtype,
        contents.shape,
        contents.stride(),
        contents.is_conj(),
    )


def _user_input(name: str, fake: Any, inputs: list[ir.Value]) -> Slot:
    if not isinstance(fake, (torch.Tensor, *torch_compat.SYMBOLS)):
        return Slot(fake, fake)
    inputs.append(ir.Value(name=name))
    value = arriving(inputs[-1], fake, is_input=True)
    for size, ours in zip(fake.shape, value.shape) if isinstance(fake, torch.Tensor) else ():
        if isinstance(size, torch.SymInt) and (label := symbols.axis_label(size)):
            labels.declare(ours, label, symbols.example(size) or 0)
    return Slot(value, fake)


def _check_inputs(
    program: torch.export.ExportedProgram, given: list[Slot], just_captured: bool
) -> None:
    """Check what the program assumes about its inputs, and has no node for."""
    if (guards := program.graph_module.meta.get(SELF_CONTAINED)) is not None:
        return input_sizes.check_guards(guards, given)
    if (env := torch_compat.fake_mode_of(program.graph).shape_env) is None:
        return
    input_sizes.check_guards(symbols.guards(env, of_kernels=just_captured), given)
    input_sizes.check_ranges(program, given)
    if not any(env.var_to_sources.values()):  # it was loaded from a file
        input_sizes.check_stored_guards(program, dict(zip(arguments.paths(program), given)))
    if not just_captured:
        input_sizes.warn_of_small_sizes(program, given)


def _tie_views(
    translator: Translator, program: Any, slots: dict[str, Any], written: set[int]
) -> None:
    """Where weights or buffers share memory that is written to, make them views of the largest."""
    stored, groups = {**program.state_dict, **program.constants}, collections.defaultdict(list)
    for name, slot in slots.items():
        if slot is not None and isinstance(contents := stored.get(name), torch.Tensor):
            groups[torch_compat.storage_of(contents)].append(name)
    for names in (names for names in groups.values() if len(names) > 1):
        if not any(torch_compat.storage_of(slots[name].fake) in written for name in names):
            continue
        spans = {name: _span(stored[name]) for name in names}
        whole = max(names, key=lambda name: (len(spans[name]), stored[name].is_contiguous()))
        for name in (name for name in names if name != whole):
            x, base = stored[name], slots[whole]
            if identity_of_weight(x) == identity_of_weight(stored[whole]):
                slots[name] = base
            elif spans[whole].start <= spans[name].start and spans[name].stop <= spans[whole].stop:
                operands = [base, list(x.shape), list(x.stride()), x.storage_offset()]
                fake = translator.fake_result(aten.as_strided.default, operands, {})
                slots[name] = translator.attempt(aten.as_strided.default, operands, {}, fake)
        apart = sorted(
            (n for n in names if slots[n].root is slots[n]), key=lambda n: spans[n].start
        )
        for first, second in itertools.pairwise(apart):
            if spans[first].stop > spans[second].start and slots[first] is not slots[second]:
                raise ExportError(
                    f"`{first}` and `{second}` may overlap in memory, and the model writes to it: "
                    "register the tensor that they are views of as a buffer, or clone them."
                )


def _span(x: torch.Tensor) -> range:
    """The places in its storage from a tensor's first element to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    return range(x.storage_offset(), x.storage_offset() + (reach + 1 if x.numel() else 0))


def _stored(builder: Builder, contents: torch.Tensor, name: str, kind: InputKind) -> Any:
    if torch_compat.is_fake(contents):  # its data is to come from ONNXProgram.apply_weights
        return builder.weight(
            torch.empty(contents.shape, dtype=contents.dtype, device="meta"), name
        )
    if kind == InputKind.CONSTANT_TENSOR:
        return constant(contents)
    if contents.is_complex():
        return Complex.unpack(builder.weight(torch.view_as_real(contents.resolve_conj()), name))
    return builder.weight(contents, name)


def _mark_results(name: str, slots: Any) -> None:
    """Say on the ONNX nodes which FX results they hold, for `verify` and for readable names."""
    several = isinstance(slots, list | tuple)
    for position, slot in enumerate(slots if several else [slots]):
        value = slot.read() if isinstance(slot, Slot) else None
        parts: dict[str, Any] = (
            {".real": value.real, ".imag": value.imag}
            if isinstance(value, Complex)
            else {"": value}
        )
        for suffix, part in parts.items():
            producer = part.ir.producer() if isinstance(part, Tensor) else None
            if producer is not None and producer.metadata_props.get("fx_node") == name:
                entry = f"{part.ir.index()}={name}" + f":{position}" * several + suffix
                earlier = producer.metadata_props.get("fx_outputs")
                producer.metadata_props["fx_outputs"] = f"{earlier},{entry}" if earlier else entry


def assemble(
    builder: Builder, inputs: list[ir.Value], named: Sequence[tuple[str, Any]]
) -> ir.Model:
    """The model that holds what was recorded, with the given slots as outputs."""
    outputs: list[ir.Value] = []
    names = [name for name, slot in named for _ in leaves(values(slot))]
    results = [leaving(x) for _, slot in named for x in leaves(values(slot))]
    for name, tensor in zip(names, checks.depending_on_checks(results)):
        if tensor.ir.producer() is None or tensor.ir in outputs:
            tensor = op.Identity(tensor)
        tensor.ir.name = name
        outputs.append(tensor.ir)
    for tensor in builder.tensors.values():
        tensor.annotate()
    opsets = {"": builder.opset, **builder.domains}
    graph = ir.Graph(inputs, outputs, nodes=builder.nodes, opset_imports=opsets, name="main_graph")
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", builder.opset)])
    return ir.Model(graph, ir_version=version, producer_name="onnxscript_ops")
