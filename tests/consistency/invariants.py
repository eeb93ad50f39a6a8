"""Results that PyTorch leaves open, such as the signs of a factor, compared by what is fixed."""

import torch

aten, prims = torch.ops.aten, torch.ops.prims

_invariants = {}


def comparable(call, results):
    """The tensors that must agree: the results themselves, for most overloads."""
    return list(_invariants[call.op](call, *results)) if call.op in _invariants else results


def compared_by(*overloads):
    """Register a function of a call and its results. It is applied to ours and to PyTorch's."""

    def register(function):
        _invariants.update(dict.fromkeys(overloads, function))
        return function

    return register


def _gram(columns):
    return columns.mH @ columns


@compared_by(aten.linalg_svd.default, aten._linalg_svd.default, prims.svd.default)
def svd(call, u, s, vh):
    if not call.arguments.get("compute_uv", True):
        return [s]
    rank = s.shape[-1]
    return s, u[..., :rank] * s.unsqueeze(-2) @ vh[..., :rank, :], _gram(u), _gram(vh.mH)


@compared_by(aten.svd.default)
def svd_with_v(call, u, s, v):
    return svd(call, u, s, v.mH) if call["compute_uv"] else (u, s, v)


@compared_by(aten.linalg_eigh.default, aten._linalg_eigh.default)
def eigh(call, values, vectors):
    if not call.arguments.get("compute_v", True):
        return [values]
    return values, vectors * values.unsqueeze(-2) @ vectors.mH, _gram(vectors)


@compared_by(aten.linalg_eigvals.default, aten._linalg_eigvals.default)
def eigenvalues(call, values):
    """In any order. The weight keeps a conjugate pair apart, whose real parts are equal."""
    return [values.gather(-1, (values.real + 0.37 * values.imag).argsort(-1))]


@compared_by(aten.linalg_eig.default)
def eig(call, values, vectors):
    matrix = call["self"].to(vectors.dtype)
    residual = (matrix @ vectors - vectors * values.unsqueeze(-2)) / matrix.norm().clamp(min=1)
    # A residual is rounding noise, which is to be small beside 1, and not beside PyTorch's noise.
    return *eigenvalues(call, values), 1 + residual, vectors.norm(dim=-2)


@compared_by(aten.linalg_tensorsolve.default)
def tensorsolve(call, x):
    """OpInfo's systems are ill-conditioned, so rounding fixes the residual and not the solution."""
    a, last = call["self"], call["dims"] or ()
    a = a.movedim(last, tuple(range(-len(last), 0))).reshape(x.numel(), x.numel())
    residual = a @ x.flatten().to(a.dtype) - call["other"].flatten().to(a.dtype)
    return [1 + residual / (a.norm() * x.norm()).clamp(min=1)]


def _at(call, indices):
    """The elements that indices point to. Which of several equal ones is meant is open."""
    x, dim = call["self"], call["dim"]
    if x.ndim == 0:
        return indices
    indices = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    return x.gather(dim, indices)


@compared_by(aten.kthvalue.default, aten.median.dim, aten.nanmedian.dim, aten.mode.default)
def order_statistic(call, values, indices):
    return values, _at(call, indices)


@compared_by(aten.topk.default)
def topk(call, values, indices):
    repeats = indices.sort(call["dim"]).values.diff(dim=call["dim"]) == 0 if indices.ndim else None
    found = [values, _at(call, indices)]
    if not call["sorted"]:
        found = [x.sort(call["dim"]).values for x in found]
    return found if repeats is None else [*found, repeats]


@compared_by(*(getattr(aten, f"max_pool{rank}d_with_indices").default for rank in (1, 2, 3)))
def max_pool(call, values, indices):
    """A dilated window may lie wholly in the padding, and then has no element to point to."""
    reached = call.run([torch.zeros(call["self"].shape)])[0] == 0
    return values, indices.where(reached, -1)
