"""An ExportedProgram as an ONNX model, before any pass has run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.export.graph_signature import InputKind, OutputKind

from onnxscript_ops import torch_adapter
from onnxscript_ops.errors import ExportError, Refusal
from onnxscript_ops.graph import Complex, Tensor, constant, op
from onnxscript_ops.graph.builder import Builder
from onnxscript_ops.registry.calls import leaves
from onnxscript_ops.translation import mutation
from onnxscript_ops.translation.conformance import arriving, leaving
from onnxscript_ops.translation.slots import Slot, values
from onnxscript_ops.translation.translator import Translator


@dataclasses.dataclass
class Translated:
    model: ir.Model
    builder: Builder
    #: The inputs and buffers that the program writes to.
    written: list[str]


def translate(
    program: torch.export.ExportedProgram,
    builder: Builder,
    table: Mapping[Any, Callable[..., Any]] | None = None,
    *,
    just_captured: bool = False,
    on_node: Callable[[], Any] = lambda: None,
) -> Translated:
    translator = Translator(builder, torch_adapter.fake_mode_of(program.graph), table)
    translator.aliases_unknown = not just_captured and any(
        mutation.may_write(node.target) for node in program.graph.nodes
    )

    def observe(name: str, slots: Any) -> None:
        _mark_results(name, slots)
        on_node()

    translator.observe = observe
    with builder.recording():
        builder.origin = {"aten_op": "input", "module": "", "source": "", "fx_node": ""}
        inputs, slots = _inputs(program, builder)
        results = translator.walk(program.graph_module, list(slots.values()), inline=True)
        raise_refusals(translator)
        written = [name for name, slot in slots.items() if isinstance(slot, Slot) and slot.version]
        named = []
        for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
            if spec.kind != OutputKind.USER_OUTPUT:
                written += [spec.target] if spec.target else []
            elif result is not None:
                named.append((spec.arg.name or "output", result))
        builder.origin = {**builder.origin, "aten_op": "output"}
        model = assemble(builder, inputs, named)
    return Translated(model, builder, written)


def raise_refusals(translator: Translator) -> None:
    if refused := list(translator.refused.values()):
        error = translator.first_error
        raise ExportError.listing(refused) from (
            error.__cause__ if isinstance(error, Refusal) else error
        )


def _inputs(
    program: torch.export.ExportedProgram, builder: Builder
) -> tuple[list[ir.Value], dict[str, Any]]:
    """The graph's inputs, and a slot for each placeholder by the name that the user knows."""
    inputs: list[ir.Value] = []
    slots: dict[str, Any] = {}
    stored = {**program.state_dict, **program.constants}
    tied: dict[Any, Slot] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        fake, name = node.meta.get("val"), spec.target or node.name
        name = node.name if name in slots else name
        if isinstance(fake, torch.Tensor) and fake.layout != torch.strided:
            raise ExportError(
                f"`{name}` is a {fake.layout} tensor, which ONNX lacks: make it dense."
            )
        try:
            if spec.kind == InputKind.USER_INPUT:
                slots[name] = _user_input(node.name, fake, inputs, builder)
            elif isinstance(contents := stored.get(spec.target or ""), torch.Tensor):
                key = _identity(contents)
                if key not in tied:
                    tied[key] = Slot(_stored(builder, contents, name, spec.kind), fake)
                slots[name] = Slot(tied[key].read(), fake)
            else:
                slots[name] = None  # an effect token, or an object that no tensor operator takes
        except Refusal as refusal:
            raise ExportError(
                f"`{name}` cannot be exported: {refusal}; {refusal.way_out}."
            ) from None
    return inputs, slots


def _identity(contents: torch.Tensor) -> Any:
    """Equal for tied weights."""
    if torch_adapter.is_fake(contents):
        return id(contents)
    return (
        contents.data_ptr(),
        contents.dtype,
        contents.shape,
        contents.stride(),
        contents.is_conj(),
    )


def _user_input(name: str, fake: Any, inputs: list[ir.Value], builder: Builder) -> Any:
    if isinstance(fake, (torch.Tensor, *torch_adapter.SYMBOLS)):
        inputs.append(ir.Value(name=name))
        return Slot(arriving(inputs[-1], fake), fake)
    return Slot(fake, fake)


def _stored(builder: Builder, contents: torch.Tensor, name: str, kind: InputKind) -> Any:
    if torch_adapter.is_fake(contents):  # its data is to come from ONNXProgram.apply_weights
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
    for name, slot in named:
        for tensor in map(leaving, leaves(values(slot))):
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
