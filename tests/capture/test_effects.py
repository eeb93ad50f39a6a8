"""An export leaves the world, the model and its inputs as they were, and loses no state."""

import argparse
import collections
import dataclasses
import functools
import io
import itertools
import linecache
import os
import random
import sys
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from onnxscript_ops import ExportError, export
from tests.capture.test_random_control_flow import imported

X = torch.linspace(0.1, 1.2, 12).reshape(4, 3)
NAN = X * torch.nan
ROWS = ({0: "rows"},)


class Model(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, x):
        return self.step(self, x)


def test_an_untaken_arm_leaves_out_what_no_result_depends_on(tmp_path, capfd):
    file = tmp_path / "batch.pt"
    file.write_text("earlier")

    def dump(x):
        print("saving", x)
        torch.save(x, file)

    def model(x):
        if x.isnan().any():
            dump(x)
            torch.autograd.set_detect_anomaly(True)
            breakpoint()
            return x.nan_to_num()
        return x * 2

    program = export(model, X, assumptions="refuse")
    assert (file.read_text(), capfd.readouterr().out) == ("earlier", "")
    assert not torch.is_anomaly_enabled()
    assert_close(program(NAN)[0], torch.zeros(4, 3))


@pytest.mark.parametrize(
    "act",
    [
        lambda file: open(file, "w").close(),
        lambda file: os.rename(file, file.with_name("other")),
        lambda file: np.ones(2).tofile(file),
        lambda file: torch.set_default_dtype(torch.float64),
        lambda file: os.environ.update(A_SETTING="1"),
    ],
)
def test_an_untaken_arm_that_would_act_is_checked(act, tmp_path):
    (file := tmp_path / "kept").write_text("earlier")

    def model(x):
        if x.isnan().any():
            act(file)
        return x * 2

    with pytest.warns(UserWarning, match="may act outside the graph"):
        program = export(model, X)
    assert (file.read_text(), torch.get_default_dtype()) == ("earlier", torch.float32)
    assert "A_SETTING" not in os.environ and len(program.assumptions) == 1


def test_an_exit_is_a_check():
    program = export(lambda x: sys.exit(1) if x.isnan().any() else x * 2, X)
    assert [entry.raises for entry in program.assumptions] == [True]


def test_a_file_that_the_example_saves_holds_real_data(tmp_path):
    def model(x):
        torch.save(x, tmp_path / "x.pt")
        return x * 2

    export(model, X)
    assert_close(torch.load(tmp_path / "x.pt"), X)


@pytest.mark.filterwarnings("ignore:The graph stops")
def test_the_model_and_its_inputs_are_left_as_they_were():
    @dataclasses.dataclass
    class Request:
        x: torch.Tensor
        history: list

    def step(self, request):
        request.history.append(next(self.steps))
        if request.x.max() > 100:
            self.args.scale /= 2
            del self.net.a
        return self.net(request.x.mul_(self.args.scale))

    net = nn.Sequential(collections.OrderedDict(a=nn.Linear(3, 3), b=nn.ReLU()))
    model = Model(step, net=net, args=argparse.Namespace(scale=3.0), steps=itertools.count())
    with pytest.warns(UserWarning, match="writes to"):
        export(model, (request := Request(X.clone(), []),))
    assert (model.args.scale, list(net._modules), next(model.steps)) == (3, ["a", "b"], 0)
    assert request.history == [] and torch.equal(request.x, X)


def test_a_cache_holds_only_real_tensors():
    mask = functools.lru_cache(lambda n: torch.ones(n, 3))

    def model(x):
        return x * mask(4) if x.sum() > 0 else x + mask(1)

    assert_close(export(model, X)(-X)[0], 1 - X)
    assert type(mask(4)) is type(mask(1)) is torch.Tensor


def test_a_patch_that_the_model_takes_back_stays_taken_back(tmp_path):
    program = imported("f = abs\ndef program(x):\n    return f(x)\n", tmp_path / "patched.py")

    def model(x):
        with mock.patch.dict(program.__globals__, f=torch.neg):
            return program(x)

    assert_close(export(model, X)(X)[0], -X)
    assert program.__globals__["f"] is abs


def test_what_another_thread_writes_is_not_undone():
    log, count, done = [], itertools.count(), threading.Event()

    def work():
        while not done.wait(0.002):
            log.append(next(count))

    (worker := threading.Thread(target=work)).start()
    try:
        export(lambda x: x * 2 if x.sum() > 0 * len(log) else x, X)
    finally:
        done.set()
        worker.join()
    assert log == list(range(next(count)))


def test_a_file_that_was_edited_after_its_import_is_not_used(tmp_path):
    source = "def program(x):\n    if x.sum() > 0:\n        x = x.sin()\n    return x\n"
    model = imported(source, file := tmp_path / "edited.py")
    file.write_text(source.replace("sin", "cos"))
    linecache.checkcache()
    with pytest.warns(UserWarning, match="The graph stops"):
        assert_close(export(model, X, compare=False)(X)[0], X.sin())


def counting(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


def remembering_the_first(self, x):
    self.first = x if self.first is None else self.first
    return x - self.first


def keeping_the_peak(self, x):
    return x / self.peak.copy_(self.peak.maximum(x.max()))


def initialising(self, x):
    if not self.ready:
        self.bias.copy_(-x.mean())
        self.ready = True
    return x + self.bias


def caching_by_position(self, x):
    self.keys[x[0].argmax()] = x[0]
    return self.keys.sum(0)


def keeping_the_longest(self, x):
    self.longest = max(self.longest, x.shape[0])
    return x / self.longest


def training(self, x):
    with torch.enable_grad():
        self.optimizer.zero_grad()
        (y := self.layer(x)).sum().backward()
        self.optimizer.step()
    return y


def trained():
    layer = nn.Linear(3, 1)
    return Model(training, layer=layer, optimizer=torch.optim.SGD(layer.parameters(), 0.1))


@pytest.mark.parametrize(
    "make, name",
    [
        (lambda: Model(counting, calls=0), "calls"),
        (lambda: Model(remembering_the_first, first=None), "first"),
        (lambda: Model(keeping_the_peak, peak=torch.zeros(())), "peak"),
        (lambda: Model(initialising, ready=False, bias=torch.zeros(())), "bias"),
        (lambda: Model(keeping_the_longest, longest=1), "longest"),
        (lambda: Model(caching_by_position, keys=torch.zeros(3, 3)), "keys"),
        (trained, "layer"),
    ],
)
def test_state_is_refused_even_where_a_second_call_gives_the_same(make, name):
    with pytest.raises(ExportError, match=f"(?s)writes to `{name}.*state=True.*state=False"):
        export(make(), X, dynamic_shapes=ROWS)


def test_a_later_real_call_does_not_act_where_the_first_did_not(tmp_path):
    def step(self, x):
        self.calls += 1
        if self.calls % 2 == 0:
            torch.save(x, tmp_path / "x.pt")
        return x * 2

    export(Model(step, calls=0), X)
    assert not list(tmp_path.iterdir())


def test_a_generator_that_the_model_holds_is_not_used_up():
    model = Model(lambda self, x: x * next(self.gains), gains=(n for n in range(9)))
    with pytest.raises(ExportError, match="generator `gains`"):
        export(model, X, state=False)
    assert next(model.gains) == 0


def tracking(self, x):
    self.calls += 1
    self.history.append(x.sum())
    self.last, self.total = x * 2, self.total + x.sum()
    if self.calls % 100 == 0:
        self.mean = float(self.total) / self.calls
        print(self.mean)
    if np.random.rand(2)[0] < 0.1 and self.training:
        return x
    self.layer.weight.data *= self.mask
    if self.table is None or len(self.table) < len(x):
        self.table = torch.arange(len(x))
    return self.layer(self.last) + self.table[: len(x), None]


def test_writes_that_no_result_depends_on_and_caches_need_no_option():
    held = {"calls": 0, "history": [], "total": 0, "table": None, "mask": torch.eye(3)}
    model = Model(tracking, layer=nn.Linear(3, 3), **held)
    with warnings.catch_warnings(action="error", category=UserWarning):
        program = export(model, X, dynamic_shapes=ROWS)
    assert_close(program(X.repeat(2, 1))[0], model(X.repeat(2, 1)))


def test_state_that_only_an_untaken_arm_sets_is_checked():
    def step(self, x):
        if x.max() > 100:
            self.scale /= 2
        return x * self.scale

    with pytest.warns(UserWarning, match="later calls read `scale`"):
        export(Model(step, scale=1.0), X)


def test_a_flag_is_carried_and_a_numpy_number_is_refused():
    def step(self, x):
        self.mean = x if self.started is False else (self.mean + x) / 2
        self.started = True
        return self.mean

    model = Model(step, started=False, mean=torch.zeros(4, 3))
    program = export(model, X, state=True)
    assert_close([program(X * n)[0] for n in (1, 2, 3)], [model(X * n) for n in (1, 2, 3)])
    with pytest.raises(ExportError, match="`calls`.*not carried"):
        export(Model(counting, calls=np.int64(0)), X, state=True)


def test_one_uniform_draw_of_pythons_is_drawn_by_the_graph():
    program = export(lambda x: x * random.random(), X)
    assert not torch.equal(program(X)[0], program(X)[0])


@pytest.mark.parametrize(
    "model, words",
    [
        (lambda x: x * random.randint(0, 1), "Python's or NumPy's generator"),
        (lambda x: x + np.random.randn(), "Python's or NumPy's generator"),
        (
            lambda x: x.sigmoid().bernoulli(generator=torch.Generator().manual_seed(1)),
            "that it seeds",
        ),
        (lambda x: torch.manual_seed(1) and torch.poisson(x.abs()), "that it seeds"),
    ],
)
def test_draws_that_a_graph_would_not_repeat_are_refused(model, words):
    before = random.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(ExportError, match=rf"(?s){words}.*test_effects.py"):
        export(model, X)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_a_model_that_asks_for_the_mode_of_gradients_is_exported_for_inference():
    def model(x):
        return x - x.mean(0) if torch.is_grad_enabled() else x - 1

    with pytest.warns(UserWarning, match="under torch.no_grad"):
        program = export(model, X)
    assert_close(program(X)[0], X - 1)
    assert torch.is_grad_enabled()


def test_a_model_without_data_is_said_not_to_be_compared():
    with pytest.warns(UserWarning, match="not compared"):
        export(nn.Linear(3, 3, device="meta"), X.to("meta"))


@pytest.mark.parametrize("link", ["if", "elif"])
@pytest.mark.slow
def test_a_long_chain_does_not_nest_deeply(link, tmp_path):
    action = {"if": "return x *", "elif": "x = x *"}[link]
    links = "".join(f"    {link if n else 'if'} len(x) == {n}: {action} {n}\n" for n in range(36))
    model = imported(f"def program(x):\n{links}    return -x\n", tmp_path / "chain.py")
    program = export(model, X, dynamic_shapes=ROWS, assumptions="refuse")
    for x in (X, X[:1], X.repeat(8, 1), X.repeat(10, 1)):
        assert_close(program(x)[0], model(x))


def test_functions_that_read_a_number_are_found_in_one_trace(tmp_path):
    helpers = "".join(f"def f{n}(x):\n    return x + int(x.mean())\n" for n in range(6))
    calls = "".join(f"    x = f{n}(x)\n" for n in range(6))
    model = imported(
        f"{helpers}def program(x):\n    note()\n{calls}    return x\n", tmp_path / "f.py"
    )
    model.__globals__["note"] = functools.partial((times := io.StringIO()).write, ".")
    export(model, X, compare=False)
    assert times.getvalue() == ".."
