"""`state=True`: what a model remembers is carried from call to call."""

import copy
import warnings

import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

from onnxscript_ops import ExportError, export, verify
from tests import support


class Model(nn.Module):
    def __init__(self, function, buffers=(), **attributes):
        super().__init__()
        self.function = function
        for name, x in dict(buffers).items():
            self.register_buffer(name, x)
        for name, x in attributes.items():
            setattr(self, name, x)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def in_place(self, x):
    window = torch.cat([self.tail, x])
    self.tail.copy_(window[-2:])
    return self.norm(window)


def assigned(self, x):
    y, self.hidden = self.cell(x, self.hidden)
    return y


def growing(self, x):
    self.past = torch.cat([self.past, x])
    return self.past.softmax(0)


def growing_from_none(self, x):
    self.past = x if self.past is None else torch.cat([self.past, x])
    return self.past.softmax(0)


def counted(self, x):
    y = x + torch.arange(self.position, self.position + x.shape[0])[:, None]
    self.position += x.shape[0]
    self.notes["total"] = self.notes["total"] + x.sum()
    return y * self.notes["total"] * self.notes["gain"]


def summed_from_a_number(self, x):
    self.total = self.total + x.sum()
    return x * self.total


def scratch(self, x):
    self.last = x.sum()
    return self.layer(x) * self.last


def child(self, x):
    return self.inner(x) + self.inner(-x).sum()


MODELS = {
    "in place": (lambda: Model(in_place, {"tail": randn(2, 3)}, norm=nn.BatchNorm1d(3)), ["tail"]),
    "a pair": (
        lambda: Model(assigned, cell=nn.LSTM(3, 4), hidden=(randn(1, 4), randn(1, 4))),
        ["hidden.0", "hidden.1"],
    ),
    "from None": (lambda: Model(assigned, cell=nn.GRU(3, 4), hidden=None), ["hidden"]),
    "a pair from None": (
        lambda: Model(assigned, cell=nn.LSTM(3, 4), hidden=None),
        ["hidden.0", "hidden.1"],
    ),
    "growing": (lambda: Model(growing, {"past": randn(0, 3)}), ["past"]),
    "growing from None": (lambda: Model(growing_from_none, past=None), ["past"]),
    "numbers and dicts": (
        lambda: Model(counted, position=0, notes={"total": randn(()), "gain": randn(())}),
        ["position", "notes.total"],
    ),
    "from a number": (lambda: Model(summed_from_a_number, total=0), ["total"]),
    "scratch": (
        lambda: Model(scratch, last=randn(()), layer=nn.utils.weight_norm(nn.Linear(3, 3))),
        [],
    ),
    "a child": (lambda: Model(child, inner=MODELS["in place"][0]()), ["inner.tail"]),
    "statistics": (
        lambda: nn.Sequential(nn.BatchNorm1d(3)),
        ["0.running_mean", "0.running_var", "0.num_batches_tracked"],
    ),
}


def exported(model, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "The model is exported in training mode")
        return export(model, randn(4, 3), dynamic_shapes=({0: "time"},), state=True, **options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_state_is_carried_from_call_to_call(name):
    make, paths = MODELS[name]
    model, chunks = make(), [randn(n, 3) for n in (5, 2, 7)]
    program = exported(model)
    expected = [model(chunk) for chunk in chunks]  # so the export has left it as it was
    assert sorted(program.initial_state) == sorted(paths)
    for _ in range(2):
        assert_close([program(chunk)[0] for chunk in chunks], expected)
        program.reset_state()

    graph, state = program.model.graph, program.initial_state
    assert [x.name for x in graph.inputs[1:]] == list(state)
    assert [x.name for x in graph.outputs[1:]] == [f"next.{path}" for path in state]
    values = list(state.values())
    for chunk, wanted in zip(chunks, expected):
        y, *values = support.run(program, chunk, *values)
        assert_close(y, wanted)


@torch.no_grad()
@pytest.mark.slow
def test_a_cache_object_in_an_attribute():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    model = Model(
        lambda self, ids: self.lm(ids, past_key_values=self.cache).logits,
        lm=transformers.LlamaForCausalLM(config),
        cache=transformers.DynamicCache(),
    )
    program = export(model, torch.randint(32, (1, 3)), dynamic_shapes=({1: "new"},), state=True)
    for ids in [torch.randint(32, (1, n)) for n in (4, 1, 2)]:
        assert_close(program(ids)[0], model(ids), rtol=1e-4, atol=1e-4)


def test_names_go_to_the_models_own_inputs_and_outputs():
    model = Model(lambda self, x: {"y": growing(self, x)}, past=randn(2, 3))
    graph = exported(model, input_names=["chunk", "surplus"], output_names="keys").model.graph
    assert [x.name for x in (*graph.inputs, *graph.outputs)] == ["chunk", "past", "y", "next.past"]


@pytest.mark.parametrize("name", ["a pair", "from None", "growing"])
def test_without_the_option_the_refusal_names_it(name):
    path = MODELS[name][1][0].partition(".")[0]
    with pytest.raises(ExportError, match=f"(?s)writes to `{path}`.*state=True.*state=False"):
        export(MODELS[name][0](), randn(4, 3))
    program = export(MODELS[name][0](), randn(4, 3), state=False)
    assert (len(program.model.graph.inputs), program.initial_state) == (1, {})


def test_what_is_overwritten_before_it_is_read_needs_no_warning():
    with warnings.catch_warnings(action="error", category=UserWarning):
        export(Model(scratch, last=randn(()), layer=nn.Linear(3, 3)), randn(4, 3))


def test_what_cannot_be_state_is_refused():
    outside, memory = torch.zeros(3), torch.zeros(4)
    for model, message in [
        (Model(lambda self, x: self.seen.append(x) or sum(self.seen), seen=[]), "a later call"),
        (Model(lambda self, x: outside.add_(x[0]) + 1), "none of its attributes"),
        (Model(lambda self, x: self.a.add_(x[0]) + self.b, a=memory[:3], b=memory[1:]), "share"),
    ]:
        with pytest.raises(ExportError, match=message):
            exported(model)


@pytest.mark.parametrize("name", ["in place", "growing from None"])
def test_verify_checks_several_calls(name):
    model = MODELS[name][0]()
    before = copy.deepcopy(model.state_dict())
    exported(model, verify=True)
    assert_close(model.state_dict(), before)


def test_verify_sees_state_that_the_graph_does_not_carry():
    calls = []

    def function(self, x):
        calls.append(None)
        return growing(self, x) * len(calls)

    model = Model(function, past=randn(2, 3))
    with pytest.raises(ExportError, match="writes to `.*calls`.* not carried"):
        exported(model)
    program = exported(model, compare=False)
    report = verify(program, model=model, other_sizes=False)
    assert not report.ok and len(report.runs) == 3


def test_an_optimizer_is_refused_as_state():
    @torch.enable_grad()
    def step(self, x):
        (loss := self.layer(x).sum()).backward()
        self.optimizer.step()
        return loss.detach()

    layer = nn.Linear(3, 1)
    model = Model(step, layer=layer, optimizer=torch.optim.Adam(layer.parameters()))
    with pytest.raises(ExportError, match="`optimizer` cannot be state.* state=False"):
        exported(model)
