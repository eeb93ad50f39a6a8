"""Derivatives and vmap in `forward`."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn, randn

from tests import support
from tests.support import DYNAMIC


def check(model, *shape):
    more = randn(shape[0] + 2, *shape[1:])
    options = {"dynamic": [{0: DYNAMIC}], "replay": [[more]], "rtol": 1e-4, "atol": 1e-4}
    return support.check(model, randn(shape), **options)


def gradient(energy):
    def model(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(energy(x).square().sum(), x)[0]

    return model


def pair_energy(x):
    distances = (x[:, None] - x).norm(dim=-1, keepdim=True) + 1
    return F.silu(F.linear(distances, WEIGHT[:, :1], WEIGHT[0])).sum(0)


WEIGHT, EDGES = randn(4, 4, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 2, 2, 1])
ENERGIES = {
    "pairs": pair_energy,
    "activations": lambda x: sum(
        f(x)
        for f in (
            *(F.relu, F.gelu, F.elu, F.softplus, F.leaky_relu, F.mish, F.hardswish, F.hardtanh),
            *(torch.tanh, torch.sigmoid, F.logsigmoid, F.hardsigmoid, torch.erf, torch.abs),
        )
    ),
    "norms": lambda x: (
        F.layer_norm(x, [4]) * F.rms_norm(x, [4]) + F.normalize(x) + F.group_norm(x, 1)
    ),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(1, True) + F.glu(x).sum(),
    "messages": lambda x: torch.zeros_like(x).index_add(
        0, EDGES, x[EDGES.flip(0)] * x.index_select(0, EDGES)
    ),
    "pieces": lambda x: torch.cat(
        [x[:, 1:].cumsum(1), x[:, 0, None], x.chunk(2, 1)[1], x.max(1, True)[0]], 1
    ),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
    "distances": lambda x: torch.cdist(x, WEIGHT),
    "images": lambda x: F.avg_pool2d(F.max_pool2d(image(x), 2), 2),
    "sampled": lambda x: F.grid_sample(
        F.pad(WEIGHT[None, None] * x[0], [1] * 4, "replicate"),
        x[None, None, :, :2].tanh(),
        align_corners=True,
    ),
    "pdist": torch.pdist,
    "resized": lambda x: F.interpolate(image(x), scale_factor=2.0),
}


def image(x):
    y = F.conv2d(
        x.view(-1, 1, 2, 2).repeat(1, 1, 5, 5).cumsum(2).cumsum(3) / 9,
        WEIGHT.view(4, 1, 2, 2),
        stride=2,
        padding=1,
    )
    return F.batch_norm(y, WEIGHT[0], WEIGHT[1].abs() + 1)


@pytest.mark.parametrize("name", ENERGIES)
@pytest.mark.slow
def test_autograd_grad(name):
    check(gradient(ENERGIES[name]), 5, 4)


def test_backward_with_weights_and_a_custom_function():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, gradient: gradient * 3)

    layer = nn.Linear(3, 2)

    @torch.enable_grad()
    def model(x):
        x = x.clone().requires_grad_()
        layer(StraightThrough.apply(x)).tanh().sum().backward(inputs=[x])
        return x.grad

    check(model, 4, 3)


def test_a_second_derivative():
    @torch.enable_grad()
    def model(x):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(F.linear(x, WEIGHT).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(first[:, 0].sum(), x)[0]

    check(model, 5, 4)


def curve(x):
    return (x @ WEIGHT).sin()[..., :2] * x[..., 3:]


TRANSFORMS = {
    "grad": func.grad(lambda x: pair_energy(x).sum()),
    "vmap": torch.vmap(lambda x: curve(x).dot(x[:2])),
    "jacobian for each row": torch.vmap(func.jacrev(curve)),
    "hessian for each row": torch.vmap(func.hessian(lambda x: curve(x).sum())),
    "vmap of layers": torch.vmap(
        lambda x: F.layer_norm(torch.cat([image(x).flatten(), WEIGHT[0]]), [148])
    ),
    "jacobian of a norm": func.jacrev(lambda x: F.layer_norm(x, [4], WEIGHT[0])),
    "jacrev": func.jacrev(curve),
    "jacfwd": func.jacfwd(curve),
    "jvp": lambda x: func.jvp(curve, (x,), (x.cos(),)),
    "vjp": lambda x: func.vjp(curve, x)[1](x[:, :2]),
    "jacobian": lambda x: torch.autograd.functional.jacobian(curve, x),
    "hessian": lambda x: torch.autograd.functional.hessian(lambda x: curve(x).sum(), x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    check(TRANSFORMS[name], 5, 4)


def test_composite_operators_stay_whole_outside_a_transform():
    program = check(lambda x: F.layer_norm(torch.vmap(torch.sin)(x), [4]), 3, 4)
    assert "aten.layer_norm.default" in {n.metadata_props["aten_op"] for n in program.model.graph}


def test_a_recurrent_network_beside_a_derivative_is_computed():
    network = nn.LSTM(4, 4, batch_first=True)
    check(lambda x: network(x)[0] + gradient(lambda x: network(x)[0])(x), 3, 2, 4)
