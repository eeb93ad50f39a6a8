"""The suite's own tests: it must be able to fail, and its rows must mean what they say."""

import dataclasses
import itertools
import pathlib
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from onnxscript_ops import graph, runtimes, targets
from onnxscript_ops.errors import Refusal
from onnxscript_ops.registry.declarations import Translation, declarations
from tests import conftest
from tests.consistency import audit, known, resizing, sources, test_overloads, trials, untraceable
from tests.consistency.calls import FLOATS, Call, seeded
from tests.consistency.judging import difference
from tests.consistency.known import MODES, On, aten, prims, skip, xfail
from tests.consistency.plan import ALWAYS_IN_FULL, Plan, Selection
from tests.consistency.trials import AGREES, Outcome, Runner, Trial

NEG = aten.neg.default
ROOT = pathlib.Path(__file__).parents[2]
LINUX = runtimes.Platform("linux", "x86_64", "onnxruntime", "1.32.0", "CPU")


@pytest.fixture
def local():
    return Runner(runtimes.resolve())


@pytest.fixture
def plant(monkeypatch):
    """Replace the translation of `neg` for one test."""

    def replace(function):
        monkeypatch.setitem(declarations(), (NEG, False), [Translation(function, None, None)])

    return replace


def off_in_float64(x):
    return -x * (1 + 1e-6) if x.dtype == torch.float64 else -x


def trial(op=NEG, *args, mode="eager", opset=20):
    args = list(args) or [torch.arange(12.0).reshape(3, 4)]
    return Trial(Call(op, args, {}, dtype=args[0].dtype), mode, opset)


def findings(runner, *rows, op=NEG):
    return audit.audit(op, runner, Selection(), rows)


@pytest.mark.parametrize("mode", MODES)
def test_a_planted_wrong_value_is_caught(local, plant, mode):
    assert local.run_one(trial(mode=mode)) == AGREES
    plant(lambda x: -x + 1e-3)
    assert local.run_one(trial(mode=mode)).kind == "wrong"


@pytest.mark.parametrize("mode", MODES)
def test_a_planted_wrong_dtype_is_caught(local, plant, monkeypatch, mode):
    plant(lambda x: (-x).to(torch.float64))
    assert local.run_one(trial(mode=mode)).kind == "refused"
    # Also where the exporter's own check would let it through.
    monkeypatch.setattr(
        "onnxscript_ops.translation.translator.conform", lambda value, *_, **__: value
    )
    outcome = local.run_one(trial(mode=mode))
    assert outcome.kind == "wrong"
    assert "torch.float64" in outcome.message


@pytest.mark.parametrize("fault", ["above the captured size", "at size 1"])
def test_a_fault_at_another_size_is_caught_by_replay(local, plant, fault):
    def faulty(x):
        width = graph.constant(x.shape[1])
        return graph.where(width == 1 if fault == "at size 1" else width > 3, x + 1, -x)

    plant(faulty)
    outcome = local.run_one(trial(mode="dynamic"))
    assert outcome.kind == "wrong"
    assert "replayed as" in outcome.message


def test_an_axis_that_the_capture_fixes_is_caught(local, monkeypatch):
    monkeypatch.setattr(trials, "_shapes", lambda inputs, dynamic: None)
    outcome = local.run_one(trial(mode="dynamic"))
    assert outcome.kind == "fixed"
    assert "cannot take" in outcome.message


@pytest.mark.parametrize(("width", "kind"), [(1, "agrees"), (4, "fixed")])
def test_a_check_may_stop_the_graph_only_at_size_1(local, plant, width, kind):
    def checked(x):
        graph.checks.require_unequal(x.shape[1], width)
        return -x

    plant(checked)
    assert local.run_one(trial(mode="dynamic")).kind == kind


def test_one_bad_call_of_a_batch_is_singled_out(local, plant):
    plant(off_in_float64)
    batch = [trial(NEG, torch.ones(2, dtype=t), mode="static") for t in (torch.half, torch.double)]
    assert [outcome.kind for outcome in local.run(batch)] == ["agrees", "wrong"]


def test_a_refusal_passes_only_below_the_default_opset_and_if_the_named_one_works(local, plant):
    def from_opset(lowest, sign):
        def function(x):
            if graph.context.current().opset < lowest:
                raise Refusal("", "too old", f"pass opset_version={lowest} or higher")
            return x * sign

        return function

    plant(from_opset(18, -1))
    assert local.run_one(trial(opset=14)) == AGREES
    plant(from_opset(18, 1))
    assert local.run_one(trial(opset=14)).kind == "wrong"
    plant(from_opset(21, -1))
    assert local.run_one(trial(opset=20)).kind == "refused"


def test_a_row_explains_its_own_failure_and_no_other(local, plant):
    plant(off_in_float64)
    row = xfail(NEG, dtypes=[torch.float64], failure="wrong", reason="planted")
    assert {t.call.dtype for t, _ in findings(local).unexpected} == {torch.float64}
    found = findings(local, row)
    assert (found.unexpected, found.stale) == ([], [])
    found = findings(local, dataclasses.replace(row, failure="refused", modes=["eager"]))
    assert found.unexpected
    assert found.stale


def test_a_failure_of_calls_together_is_explained_only_by_its_message():
    failure = Outcome("load", f"{known.ONLY_TOGETHER}: a value is lost")
    row = xfail(NEG, failure="load", reason="planted")
    assert not row.explains(trial(), failure)
    assert dataclasses.replace(row, message="value is lost").explains(trial(), failure)


def test_the_default_runtime_is_tested_at_the_newest_opset_of_its_target(local):
    assert local.newest_opset == targets.find(local.target).newest_opset


def test_a_stale_row_is_caught(local):
    row = xfail(NEG, dtypes=[torch.int8], modes=["eager"], failure="wrong", reason="mended")
    (complaint,) = findings(local, row).stale
    assert "'mended' no longer fails" in complaint
    assert not findings(local, dataclasses.replace(row, reported=True)).stale
    assert not findings(local, dataclasses.replace(row, on=On(provider="CoreML"))).stale


@pytest.mark.parametrize("row", [xfail(NEG, failure="run", reason="?"), skip(NEG, reason="?")])
def test_a_row_that_matches_nothing_is_caught(local, row):
    (complaint,) = findings(local, dataclasses.replace(row, when=lambda call: False)).stale
    assert "matches no sample" in complaint


def test_a_skipped_call_is_not_run(local, plant):
    seen = set()
    plant(lambda x: seen.add(x.dtype) or -x)
    findings(local, skip(NEG, dtypes=[torch.int16], reason="crashes"))
    assert torch.int32 in seen
    assert torch.int16 not in seen


@pytest.mark.parametrize(
    ("on", "included"),
    [
        (On(), True),
        (On("linux", "x86_64", "onnxruntime", ">=1.27,<2", "CPU"), True),
        (On(os="darwin"), False),
        (On(cpu="arm64"), False),
        (On(runtime="web"), False),
        (On(version="<1.4"), False),
        (On(version="==1.3.*"), False),
        (On(provider="CUDA"), False),
    ],
)
def test_platforms_match_field_by_field(on, included):
    assert on.includes(LINUX) is included


@pytest.mark.parametrize(
    ("changes", "explained"),
    [
        ({}, True),
        ({"dtypes": [torch.float32], "modes": ["eager"], "opsets": [20], "message": "ker"}, True),
        ({"when": lambda call: call["self"].ndim == 2}, True),
        ({"ops": [aten.abs.default], "everywhere": True, "message": "kernel"}, True),
        ({"ops": [aten.abs.default]}, False),
        ({"dtypes": [torch.bool]}, False),
        ({"modes": ["dynamic"]}, False),
        ({"opsets": [14]}, False),
        ({"when": lambda call: call["self"].ndim == 0}, False),
        ({"message": "shape"}, False),
        ({"failure": "wrong"}, False),
    ],
)
def test_rows_match_field_by_field(changes, explained):
    row = dataclasses.replace(xfail(NEG, failure="load", reason="missing"), **changes)
    assert row.explains(trial(), Outcome("load", "no kernel")) is explained


@pytest.mark.parametrize(
    "changes",
    [{"reason": " "}, {"ops": [aten.neg]}, {"failure": "error"}, {"modes": ["fast"]}],
)
def test_a_malformed_row_is_rejected(changes):
    with pytest.raises(ValueError):
        dataclasses.replace(xfail(NEG, failure="load", reason="missing"), **changes)


def test_reported_rows_apply_to_their_platforms_alone():
    def reported(**changes):
        platform = dataclasses.replace(LINUX, **changes)
        return [row for row in known.rows() if row.reported and row.on.includes(platform)]

    assert not reported()
    (row,) = reported(os="windows", version="1.21.0", provider="Dml")
    assert row.matches(trial(aten.glu.default, torch.ones(2, 2), 0))
    assert not row.matches(trial(aten.glu.default, torch.ones(2, 2), 1))
    (row,) = reported(os="darwin", cpu="arm64")
    assert row.matches(trial(aten.native_layer_norm.default, torch.ones(2, 1), [1]))
    (row,) = reported(version="1.13.1", provider="CUDA")
    assert row.matches(trial(aten.layer_norm.default, torch.ones(2, 2), [2, 2], opset=14))
    assert not row.matches(trial(aten.layer_norm.default, torch.ones(2, 2), [2, 2], opset=17))


def test_every_row_is_about_an_overload_that_is_tested():
    assert {op for row in known.rows() for op in row.ops} <= set(sources.subjects())


@pytest.fixture
def run_test_of_neg(local):
    def run(selection=None, update=False):
        option = SimpleNamespace(runtime="onnxruntime", update_untraceable=update)
        node = SimpleNamespace(user_properties=[])
        case = test_overloads.TestOverloads()
        case.request = SimpleNamespace(config=SimpleNamespace(option=option), node=node)
        case.runner, case.selection = local, selection or Selection()
        getattr(case, audit.name_of_test(NEG))()
        return dict(node.user_properties)

    return run


@pytest.fixture
def own_list(monkeypatch, tmp_path):
    """An empty list of untraceable calls, for this version of PyTorch."""
    monkeypatch.setattr(untraceable, "LIST", tmp_path / "untraceable.txt")
    untraceable.LIST.write_text("#")
    untraceable._read.cache_clear()
    untraceable.update({})
    yield
    untraceable._read.cache_clear()


def test_an_overload_that_nothing_exercises_fails(run_test_of_neg, monkeypatch):
    monkeypatch.setattr(sources, "calls", lambda op, dtype, seed: iter(()))
    with pytest.raises(pytest.fail.Exception, match="Nothing exercises aten.neg.default"):
        run_test_of_neg()


@pytest.mark.parametrize("seed", [0, 1])
def test_a_capture_that_always_fails_is_caught(run_test_of_neg, monkeypatch, seed):
    def broken(*args, **kwargs):
        raise RuntimeError("planted")

    monkeypatch.setattr(torch.export, "export", broken)
    with pytest.raises(pytest.fail.Exception, match="(?s)static mode: all.*dynamic mode: all"):
        run_test_of_neg(Selection(seed=seed))


def test_the_list_of_untraceable_calls_is_strict_both_ways(run_test_of_neg, monkeypatch, own_list):
    def not_float32(calls, dynamic):
        if any(call.dtype == torch.float32 for call in calls):
            raise trials._Untraceable from RuntimeError("planted")
        return capture(calls, dynamic)

    capture = trials._capture
    with monkeypatch.context() as patch:
        patch.setattr(trials, "_capture", not_float32)
        for seed in (0, 1):  # with another, it is that PyTorch alone captures the call
            with pytest.raises(pytest.fail.Exception, match="dynamic mode: float32.*Listed: none"):
                run_test_of_neg(Selection(seed=seed))
        untraceable.update(run_test_of_neg(update=True)["untraceable"])
        run_test_of_neg()
    with pytest.raises(pytest.fail.Exception, match="dynamic mode: none. Listed: float32"):
        run_test_of_neg()


def test_every_listed_overload_is_tested():
    if untraceable.is_for_this_pytorch():
        assert set(untraceable._read()[1]) <= set(map(str, sources.subjects()))


@pytest.mark.parametrize(
    "op",
    [aten.linear.default, aten.convolution.default, aten.special_erf.default, prims.neg.default],
    ids=["composite", "inside a composite", "alias", "prim"],
)
def test_an_overload_is_reached_without_samples_of_ours(op):
    assert not next(sources.calls(op, torch.float32)).sample.startswith("samples.")


def planned(op, seed=0):
    chosen = [t for batch in Plan(op, Selection(seed=seed), 21).batches() for t in batch]
    return [(t.call.dtype, t.opset, t.mode, t.call.tensors[0].tolist()) for t in chosen]


def test_a_seed_moves_the_choice():
    assert planned(aten.flip.default, 1) == planned(aten.flip.default, 1)
    assert planned(aten.flip.default, 1) != planned(aten.flip.default)


@pytest.mark.parametrize("op", ALWAYS_IN_FULL, ids=str)
def test_some_overloads_meet_every_mode_dtype_and_opset_by_default(op):
    cells = {cell[:3] for cell in planned(op)}
    assert cells >= set(itertools.product(FLOATS, (targets.OLDEST_OPSET, 18, 20, 21), MODES))
    assert {opset for _, opset, _ in cells} == set(range(targets.OLDEST_OPSET, 22))


def test_the_default_run_is_the_same_every_time_and_meets_every_dtype_and_opset():
    def chosen(seed):
        sources.opinfo.samples.cache_clear()
        with seeded(seed):
            return planned(aten.flip.default)

    dtypes, opsets, modes, _ = map(list, zip(*chosen(1)))
    assert chosen(1) == chosen(2)
    assert (len(set(dtypes)), len(set(opsets)), len(set(modes))) == (12, 4, 3)


@pytest.mark.slow
def test_a_failure_prints_the_command_that_reruns_its_sample(local, plant, tmp_path):
    plant(off_in_float64)
    found = findings(local)
    text = audit.report(found, "onnxruntime", "onnxruntime")
    _python, *arguments = shlex.split(text.splitlines()[2])
    (tmp_path / "planted.py").write_text(
        "import torch, onnxscript_ops\n"
        "onnxscript_ops.implements(torch.ops.aten.neg.default)(lambda x: -x * (1 + 1e-6))\n"
    )
    options = ["-p", "planted", "-o", f"pythonpath=. {tmp_path.as_posix()}", "--print-rows"]
    command = [sys.executable, *arguments, *options]
    rerun = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "\n".join(text.splitlines()[:3]) in rerun.stdout
    assert "\n" + audit.rows_to_add(found, local.runtime.platform)[0] in rerun.stdout
    assert rerun.stdout.count("\nwrong (") == 1


def test_a_printed_row_explains_the_failure(local, plant):
    plant(off_in_float64)
    (text,) = audit.rows_to_add(findings(local), local.runtime.platform)
    rows = eval(text.replace("...", "'planted'"), vars(known))
    found = findings(local, *rows)
    assert (found.unexpected, found.stale) == ([], [])


def test_float64_decides_where_pytorch_is_the_noisy_side():
    def product(a, b):  # loses all its digits in float32
        return (a + b) - a

    call = Call(aten.add.Tensor, [torch.full([2], 1e9), torch.ones(2)], {}, reference=product)
    assert not difference(call, [torch.ones(2)])
    assert not difference(call, [torch.zeros(2)])
    assert difference(call, [torch.full([2], 5.0)])


@pytest.mark.parametrize(
    ("given", "wrong"),
    [(2**62, 1 - 2**62), (torch.nan, 0.0), (1.0, torch.nan), (torch.inf, torch.inf), (1j, 1j)],
)
def test_values_that_a_loose_comparison_would_pass(given, wrong):
    call = Call(NEG, [torch.tensor([given])], {})
    assert not difference(call, [-call["self"]])
    assert difference(call, [torch.tensor([wrong])])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [0.015, 1e-4])
def test_a_small_result_is_held_as_tightly_as_a_large_one(dtype, size):
    call = Call(NEG, [torch.full([3], size, dtype=dtype)], {})
    assert not difference(call, [-call["self"] * (1 + torch.finfo(dtype).eps)])
    assert difference(call, [torch.zeros(3, dtype=dtype)])
    assert difference(call.with_tensors([torch.zeros(3, dtype=dtype)]), [call["self"]])


@pytest.mark.parametrize(("size", "wrong"), [(1.0, False), (1e-6, True)])
def test_terms_that_cancel_may_leave_a_residue_of_their_own_size(size, wrong):
    call = Call(aten.sum.default, [torch.tensor([size, -size])], {})
    assert bool(difference(call, [torch.tensor(1e-7)])) is wrong


def test_random_results_are_judged_by_shape():
    call = Call(aten.rand_like.default, [torch.ones(3)], {})
    assert not difference(call, [torch.zeros(3)])
    assert difference(call, [torch.zeros(4)])


def test_factors_are_judged_up_to_sign():
    call = Call(aten.linalg_svd.default, [torch.tensor([[3.0, 1.0], [0.0, 2.0]])], {})
    u, s, vh = call.expected.results
    assert not difference(call, [-u, s, -vh])
    assert difference(call, [-u, s, vh])


def test_replays_keep_to_what_pytorch_accepts():
    call = Call(aten.mm.default, [torch.ones(4, 5), torch.ones(5, 3)], {})
    captured = resizing.for_capture(call)
    others = resizing.replays(call, captured, lambda other: other.expected is not None)
    shapes = [(*a.shape, *b.shape) for a, b in (each.tensors for each in [captured, *others])]
    assert shapes[:3] == [(3, 4, 4, 2), (4, 5, 5, 3), (1, 1, 1, 1)]
    assert len(set(shapes)) == 5


def test_shards_share_out_the_overloads_and_keep_other_tests():
    def item(name, parent):
        return SimpleNamespace(name=name, parent=SimpleNamespace(name=parent))

    def chosen(number):
        items = [item(name, "TestOverloads") for name in names] + [item("other", "test_cli.py")]
        option = SimpleNamespace(shard=(number, 3), family=None)
        hook = SimpleNamespace(pytest_deselected=lambda items: None)
        conftest.pytest_collection_modifyitems(SimpleNamespace(option=option, hook=hook), items)
        return [each.name for each in items]

    names = [audit.name_of_test(op) for op in sources.subjects()]
    shards = [chosen(number) for number in (1, 2, 3)]
    assert sorted(sum(shards, [])) == sorted(names + ["other"] * 3)
    assert min(map(len, shards)) > len(names) / 4
