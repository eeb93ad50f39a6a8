"""`compare` on hand-written ONNX, with runtimes that are wrong in known ways."""

import dataclasses

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from onnxscript_ops.verifier import InputError, compare
from tests.runtimes.test_runtimes import ENDLESS
from tests.verifier.support import (
    breaking_environment,
    chain,
    op_types,
    parse,
    with_wrong_fusion,
    with_wrong_kernel,
)

FILLER = ["Sin", "Neg"] * 15


def found(report):
    return [(op_types(culprit), culprit.blame) for culprit in report.culprits]


def test_runtimes_that_agree(local):
    assert compare(chain(*FILLER), runtime=local, against="reference").ok


def test_each_use_of_a_wrong_kernel_is_a_culprit(local):
    model = chain("Tanh", *FILLER, "Tanh", "Neg")
    report = compare(model, runtime=with_wrong_kernel("Tanh", "Erf"), against=local)
    assert found(report) == [(["Tanh"], "kernel")] * 2
    assert [culprit.nodes[0].name for culprit in report.culprits] == ["v1", "v32"]


@pytest.mark.parametrize("offset", range(4))
@pytest.mark.parametrize("length", [2, 5, 12])
def test_a_fusion_is_narrowed_to_its_own_nodes_wherever_it_lies(offset, length):
    pattern = ["Erf", *["Neg"] * (length - 2), "Tanh"]
    model = chain(*FILLER[: 8 + offset], *pattern, *FILLER)
    assert found(compare(model, runtime=with_wrong_fusion(*pattern))) == [(pattern, "optimizer")]


def test_branches_functions_and_sequences_survive_the_cutting(local):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "my": 1]>
    g (float[4] x) => (float[4] y, seq(float[1]) parts) {
        y = Tanh(picked)
        outer = my.Twice(x)
        parts = SplitToSequence(outer)
        joined = ConcatFromSequence<axis = 0>(parts)
        yes = Constant<value = bool {1}>()
        picked = If(yes) <
            then_branch = a () => (float[4] t) { t = Add(outer, joined) },
            else_branch = b () => (float[4] e) { e = Neg(outer) }>
    }
    <domain: "my", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    report = compare(model, runtime=with_wrong_kernel("Tanh", "Erf"), against=local)
    assert found(report) == [(["Tanh"], "kernel")]
    assert "parts" in report.notes[0]


def test_an_optimizer_that_needs_most_of_a_long_graph_is_still_narrowed():
    pattern = ["Erf", *["Neg"] * 20, "Tanh"]
    report = compare(chain("Sin", *pattern, "Cos"), runtime=with_wrong_fusion(*pattern))
    assert found(report) == [(pattern, "optimizer")]


def test_random_nodes_are_no_fault(local):
    assert compare(chain("Sin", "RandomNormalLike", "Tanh"), runtime=local, against="reference").ok


@pytest.mark.parametrize("own_baseline", [False, True])
def test_a_crash_is_a_finding(tmp_path, local, own_baseline):
    spec = breaking_environment(tmp_path, "Tanh", "os.abort()")
    model = chain("Sin", "Neg", "Tanh", "Cos")
    report = compare(model, runtime=spec, against=None if own_baseline else local)
    assert found(report) == [(["Tanh"], "kernel")]
    assert not report.ok and report.culprits[0].error.symptom == "crash"
    saved = onnx.load(report.save_reproducer(tmp_path / "bug") / "model.onnx")
    assert [node.op_type for node in saved.graph.node] == ["Tanh"]


def test_a_hang_is_a_finding():
    (culprit,) = compare(parse(ENDLESS), timeout=1.5).culprits
    assert (culprit.op, culprit.error.symptom) == ("Loop", "hang")


@pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs a provider that takes no standard node",
)
def test_a_provider_that_hands_everything_back_is_reported():
    report = compare(chain("Sin", "Tanh"), runtime="onnxruntime:Azure")
    assert len(report.handed_back) == 2 and "every node back to the CPU" in str(report)


LOOKUP = parse("""g (int64[batch, length] ids, float[batch, 2] x) => (float[?, ?] y, float z)
    <float[3] table = {1, 2, 3}> { y = Gather(table, ids) z = ReduceSum<keepdims = 0>(x) }""")


def test_generated_inputs_follow_the_sizes_and_the_seed(local):
    def run(**options):
        return compare(
            LOOKUP, runtime=with_wrong_kernel("ReduceSum", "ReduceMax"), against=local, **options
        ).runs[0]

    assert run(sizes={"length": 70}).inputs == "ids int64[3, 70], x float32[3, 2]"
    assert run(sizes={"ids": (5, 1)}).inputs == "ids int64[5, 1], x float32[5, 2]"
    assert run(seed=1) == run(seed=1) != run(seed=2)


IDS, X = np.zeros((2, 3), np.int64), np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"inputs": {"ids": IDS, "X": X}}, "no input 'X': it takes 'ids', 'x'"),
        ({"inputs": {"ids": IDS}}, "no value for 'x'"),
        ({"inputs": [IDS]}, "Got 1 inputs"),
        (
            {"inputs": [IDS, X.astype(float)]},
            r"'x' must be float32\[batch, 2\], not float64\[2, 2\]",
        ),
        ({"inputs": [IDS, X[0]]}, r"not float32\[2\]"),
        ({"inputs": [IDS, X[:1]]}, "'batch' is 1 in input 'x', but 2"),
        ({"inputs": [IDS, np.array(["a"])]}, "not a numeric tensor"),
        ({"inputs": [IDS + 9, X]}, "baseline.*cannot run"),
        ({"sizes": {"width": 2}}, "'width' is neither"),
        ({"sizes": {"x": (2, 3)}}, "'x' must be"),
        ({"sizes": {"batch": 2}, "inputs": [IDS, X]}, "either inputs or sizes"),
    ],
)
def test_wrong_inputs_get_one_sentence(local, options, words):
    with pytest.raises(InputError, match=words) as raised:
        compare(LOOKUP, runtime=local, **options)
    assert "\n" not in str(raised.value)


def test_inputs_come_from_each_kind_of_file(local, tmp_path):
    np.savez(tmp_path / "named.npz", x=X.astype(">f4"), ids=np.asfortranarray(IDS))
    np.savez(tmp_path / "unnamed.npz", IDS, X)
    torch.save((torch.tensor(IDS), torch.tensor(X)), tmp_path / "tuple.pt")
    for path in tmp_path.iterdir():
        (run,) = compare(LOOKUP, path, runtime=local).runs
        assert run.inputs == "ids int64[2, 3], x float32[2, 2]"
    np.save(tmp_path / "x.npy", np.ones((7, 8), np.float32))
    assert (
        compare(chain("Neg"), tmp_path / "x.npy", runtime=local).runs[0].inputs == "x float32[7, 8]"
    )


def test_pickled_code_is_not_run(local, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"x": Trap()}, tmp_path / "x.pt")
    np.savez(tmp_path / "x.npz", x=np.array([Trap()]))
    for name in ("x.pt", "x.npz"):
        with pytest.raises(InputError, match="more than plain tensors"):
            compare(chain("Neg"), tmp_path / name, runtime=local)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("node", "does", "options", "advice"),
    [
        ("MatMul(x, x)", "Mul", {}, "use_tf32=0"),
        ("MatMul(x, x)", "Mul", {"use_tf32": "0"}, "another version"),
        ("Softmax(x)", "Neg", {}, 'target="onnxruntime-cuda"'),
    ],
)
def test_known_faults_of_cuda_get_their_own_advice(local, node, does, options, advice):
    dtype = "double" if node.startswith("Softmax") else "float"
    runtime = with_wrong_kernel(node.partition("(")[0], does)
    runtime.platform = dataclasses.replace(runtime.platform, provider="CUDA")
    runtime.options = options
    model = parse(f"g ({dtype}[4, 4] x) => ({dtype}[4, 4] y) {{ y = {node} }}")
    (culprit,) = compare(model, runtime=runtime, against=local).culprits
    assert advice in culprit.advice
