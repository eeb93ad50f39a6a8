"""`verify` on programs from both exporters, with faults planted in their graphs."""

import pickle

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

import onnxscript_ops
from onnxscript_ops.verifier import InputError, VerificationError, verify, verify_export
from tests.verifier.support import (
    BATCH,
    Deep,
    Function,
    op_types,
    sample,
    stock,
    with_wrong_fusion,
    with_wrong_kernel,
)


def ours(model, *args, **options):
    return onnxscript_ops.export(model, args or (sample(),), **options)


@pytest.fixture(params=[ours, stock])
def export(request):
    return request.param


def mistake(program, op_type, other, which=0):
    [node for node in program.model.graph if node.op_type == op_type][which].op_type = other
    return program


def found(report):
    return [(culprit.op, culprit.blame) for culprit in report.culprits]


def test_a_sound_model_agrees_at_several_sizes(export):
    report = verify(export(Deep(torch.sin, depth=2), dynamic_shapes=BATCH))
    assert report.ok and report and report.culprits == []
    assert [run.inputs for run in report.runs] == [f"x float32[{n}, 32]" for n in (4, 5, 3)]


def test_independent_faults_are_listed_in_order_and_their_victims_are_not(export, local):
    program = export(Deep(torch.sin, depth=6))
    mistake(mistake(program, "Sin", "Cos"), "Tanh", "Sigmoid", which=1)
    report = verify(program, runtime=local)
    assert found(report) == [
        ("aten.tanh.default", "translation"),
        ("aten.sin.default", "translation"),
    ]
    assert not report and report.trace[-1].own < 1e-6 < 1e-2 < report.trace[-1].accumulated


def test_a_wrong_kernel_is_narrowed_to_its_node_inside_an_operator():
    program = stock(Function(lambda x: F.silu(x).cos()))
    report = verify(program, runtime=with_wrong_kernel("Sigmoid", "Tanh"))
    assert found(report) == [("aten.silu.default", "kernel")]
    assert op_types(report.culprits[0]) == ["Sigmoid"]


@pytest.mark.parametrize("op_type, other", [("Sqrt", "Abs"), ("Div", "Mul")])
def test_a_fault_in_a_fused_norm_is_found_at_its_result(local, op_type, other):
    program = ours(Function(lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1)))
    report = verify(mistake(program, op_type, other), runtime=local)
    assert found(report) == [("aten.mul.Tensor", "translation")]


def test_a_wrong_fusion_is_found_beside_a_wrong_translation(export):
    program = mistake(export(Deep(lambda x: x.sin().cos(), depth=4)), "Tanh", "Sigmoid")
    report = verify(program, runtime=with_wrong_fusion("Sin", "Cos"))
    assert found(report) == [
        ("aten.tanh.default", "translation"),
        ("aten.sin.default", "optimizer"),
    ]
    assert report.culprits[1].ops == ("aten.sin.default", "aten.cos.default")


def test_amplified_rounding_is_no_fault_unless_a_tolerance_is_given(export, local):
    program = export(Deep(lambda x: torch.sin(30000 * x), depth=4))
    report = verify(program, runtime=local)
    assert not report.runs[0].agrees
    assert report.ok and report.culprits == []
    assert (report.drift.op, report.drift.blame) == ("aten.sin.default", "rounding")
    strict = verify(program, runtime=local, rtol=1e-5)
    assert (strict.ok, strict.culprits, strict.headline) == (False, [], "Differs, by rounding only")


def test_a_fault_is_not_lost_in_amplified_rounding(export, local):
    program = export(Deep(lambda x: torch.sin(1e7 * x), depth=4))
    report = verify(mistake(program, "Tanh", "Softsign", which=-1), runtime=local)
    assert found(report) == [("aten.tanh.default", "translation")]


def test_a_half_precision_model_is_no_false_alarm(local):
    model = torch.nn.Sequential(Deep(torch.sin, depth=8).half(), Function(lambda x: x.float()))
    assert verify(ours(model.eval(), sample().half()), runtime=local).ok


def test_a_size_that_was_baked_in(local):
    from onnxscript import opset18 as op

    table = {torch.ops.aten.mean.dim: lambda x, *_, **__: op.Div(op.ReduceSum(x, [0]), 4.0)}
    model = Function(lambda x: x.sin().mean(0, keepdim=True).cos())
    program = stock(model, dynamic_shapes=BATCH, custom_translation_table=table)
    assert verify(program, runtime=local, other_sizes=False).ok
    (culprit,) = verify(program, runtime=local).culprits
    assert (culprit.op, culprit.inputs) == ("aten.mean.dim", "x float32[5, 32]")
    assert "baked in" in culprit.evidence


def test_other_sizes_keep_to_what_the_program_allows(local):
    half = torch.export.Dim("half", min=2, max=17)
    program = stock(Function(lambda x: F.glu(x, 1)), dynamic_shapes=({1: 2 * half},))
    report = verify(program, runtime=local)
    assert [run.inputs for run in report.runs] == [f"x float32[4, {n}]" for n in (32, 34, 18)]


def test_a_fault_that_the_outputs_hide_needs_thorough(export, local):
    program = mistake(export(Function(lambda x: x.tanh().argmax(1))), "Tanh", "Softsign")
    assert verify(program, runtime=local).ok
    report = verify(program, runtime=local, thorough=True)
    assert found(report) == [("aten.tanh.default", "translation")]


def test_a_slight_inexactness_that_does_no_harm_is_not_listed_beside_a_fault(local):
    from onnxscript import opset18 as op

    table = {torch.ops.aten.exp.default: lambda x: op.Mul(op.Exp(x), 1.0005)}
    model = Function(lambda x: ((x.exp() / 1000) + x).sin() + x.cos().tanh())
    program = mistake(stock(model, custom_translation_table=table), "Tanh", "Sigmoid")
    assert [c.op for c in verify(program, runtime=local).culprits] == ["aten.tanh.default"]
    assert len(verify(program, runtime=local, thorough=True).culprits) == 2


def test_other_signs_of_singular_vectors_are_no_fault(local):
    def rebuilt(x):
        u, s, vh = torch.linalg.svd(x[:, :3], full_matrices=False)
        return ((u * s) @ vh).tanh()

    program = ours(Function(rebuilt))
    assert verify(program, runtime=local, thorough=True).ok
    report = verify(mistake(program, "Tanh", "Sigmoid", which=-1), runtime=local)
    assert found(report) == [("aten.tanh.default", "translation")]


def test_operators_after_a_random_draw_are_still_checked(export, local):
    program = export(Function(lambda x: (x + torch.rand_like(x)).sin()))
    state = torch.get_rng_state()
    report = verify(program, runtime=local)
    assert report.ok and "random" in report.notes[0]
    assert torch.equal(state, torch.get_rng_state())
    report = verify(mistake(program, "Sin", "Cos"), runtime=local)
    assert found(report) == [("aten.sin.default", "translation")]


@pytest.mark.filterwarnings("ignore:The model")
def test_writes_in_place_confuse_nothing_and_harm_nothing(local):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.ones(1))

        def forward(self, x):
            self.calls.add_(1)
            y = x.sin()
            y[:, :3].mul_(self.calls)
            x.neg_()
            return y.relu_().tanh() + x

    model, x = Counting().eval(), sample()
    program = ours(model, x.clone(), state=False)
    assert verify(program, (x,), runtime=local, thorough=True).ok
    report = verify(mistake(program, "Relu", "Abs"), (x,), runtime=local)
    assert found(report) == [("aten.relu_.default", "translation")]
    assert model.calls.item() == 1 and torch.equal(x, sample())


def test_a_fault_inside_a_no_grad_region(export, local):
    program = export(Function(lambda x: torch.no_grad()(lambda y: y.sin().tanh().cos())(x * 2) + 1))
    report = verify(mistake(program, "Tanh", "Sigmoid"), runtime=local)
    assert found(report) == [("aten.tanh.default", "translation")]
    assert op_types(report.culprits[0]) == ["Sigmoid"]


def test_a_fault_after_a_branch(export, local):
    model = Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),)).tanh())
    report = verify(mistake(export(model), "Tanh", "Sigmoid"), runtime=local)
    assert found(report) == [("aten.tanh.default", "translation")]


def test_keywords_constants_complex_numbers_and_renamed_outputs(export, local):
    class Mixed(torch.nn.Module):
        def forward(self, z, count, nothing, *, shift, scale):
            return {"product": z * z, "sum": (scale * count + shift).tanh()}

    args = (torch.view_as_complex(sample(3, 2)), 3, None)
    kwargs = {"shift": sample(2), "scale": sample(3)[1:]}
    program = export(Mixed().eval(), *args, kwargs=kwargs, output_names=["tanh", "mul_9"])
    assert verify(program, args, dict(reversed(kwargs.items())), runtime=local, thorough=True).ok
    report = verify(mistake(program, "Tanh", "Sigmoid"), args, kwargs, runtime=local)
    assert found(report) == [("aten.tanh.default", "translation")]
    with pytest.raises(InputError, match="count was fixed to 3"):
        verify(program, (args[0], 4, None), kwargs, runtime=local)


def test_invalid_onnx_is_the_translations_fault(local):
    program = mistake(stock(Function(lambda x: x.sin().tanh().cos())), "Tanh", "Not")
    (culprit,) = verify(program, runtime=local).culprits
    assert (culprit.op, culprit.blame) == ("aten.tanh.default", "translation")
    assert culprit.error.symptom == "load" and "invalid" in culprit.evidence


def test_a_wrong_folded_constant_is_named_and_not_its_readers(local):
    table = sample(1, 1, 4, 32)
    model = Function(lambda x: x * (t := F.avg_pool2d(table, 3, 1, 1, divisor_override=4)) + t)
    assert found(verify(stock(model), runtime=local)) == [
        ("aten.avg_pool2d.default", "translation")
    ]


def test_an_input_size_that_was_declared_static(local):
    """Beside amplified rounding, which must not be taken for the reason."""
    program = stock(Deep(lambda x: torch.sin(30000 * x), depth=2), dynamic_shapes=BATCH)
    program.model.graph.inputs[0].shape = ir.Shape([4, 32])
    (culprit,) = verify(program, runtime=local).culprits
    assert (culprit.op, culprit.error.symptom) == ("the whole model", "run")


def test_a_size_that_was_baked_into_a_declared_shape(local):
    model = Function(lambda x: x.sin().flatten().cos())
    program = stock(model, dynamic_shapes=BATCH)
    graph = program.model.graph
    sine, reshape = (next(n for n in graph if n.op_type == kind) for kind in ("Sin", "Reshape"))
    sizes = ir.node("Shape", sine.outputs)
    shape = ir.node("ReduceProd", sizes.outputs)
    graph.insert_after(sine, [sizes, shape])
    reshape.replace_input_with(1, shape.outputs[0])
    assert verify(program, runtime=local).ok
    sine.outputs[0].shape = ir.Shape([4, 32])
    (culprit,) = verify(program, runtime=local).culprits
    assert (culprit.op, culprit.blame) == ("aten.sin.default", "translation")
    assert "fixes axis 0" in culprit.evidence


def test_an_operator_that_the_stock_optimizer_deleted_is_named(local):
    program = stock(Function(lambda x: (x.relu() + 1e-8).log()))
    assert found(verify(program, runtime=local)) == [("aten.add.Tensor", "translation")]


def test_wrong_arguments_get_one_sentence(local):
    program = ours(Function(torch.sin))
    for args, options, words in [
        ((sample(5, 32),), {}, r"x must be float32\[4, 32\], not float32\[5, 32\]"),
        ((sample().double(),), {}, "not float64"),
        ((sample(), sample()), {}, "not laid out as at export"),
        ((3.0,), {}, "must be a tensor"),
        ((sample(),), {"rtol": -1}, "rtol must be"),
    ]:
        with pytest.raises(InputError, match=words):
            verify(program, args, runtime=local, **options)


def test_verify_export_raises_with_the_report(local):
    with pytest.raises(VerificationError, match="aten.sin.default") as raised:
        verify_export(mistake(ours(Function(torch.sin)), "Sin", "Cos"), runtime=local)
    assert not raised.value.report.ok


def test_progress_is_shown_on_request(local, capsys):
    program = mistake(ours(Function(torch.sin)), "Sin", "Cos")
    verify(program, runtime=local)
    assert capsys.readouterr().err == ""
    verify(program, runtime=local, progress=True)
    assert "whose fault" in capsys.readouterr().err


def test_verify_can_be_sent_to_a_worker(local):
    sent_to_a_worker = pickle.loads(pickle.dumps(onnxscript_ops.verify))
    assert sent_to_a_worker(ours(Function(torch.sin)), runtime=local).ok
