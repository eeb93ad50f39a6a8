"""Turns a plain function into a test: it is exported once, and run at other sizes and values."""

import warnings

import pytest
import torch

from tests import support


def feed(shapes, seed):
    """Each entry is a tensor, or the shape of a random one."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(x if torch.is_tensor(x) else torch.randn(x, generator=generator) for x in shapes)


def rows(*counts):
    return [[(count, 3)] for count in counts]


def signs(*scales):
    """Inputs of one shape, whose elements are all near the scale."""
    return [[scale * torch.linspace(0.8, 1.2, 12).reshape(4, 3)] for scale in scales]


def axes_that_vary(feeds):
    sizes = (zip(*(x.shape for x in each)) for each in zip(*feeds))
    return [{a: support.DYNAMIC for a, ns in enumerate(axes) if len(set(ns)) > 1} for axes in sizes]


def exported(model, given, **options):
    """Returns the program, and the feeds of which the first was the example."""
    feeds = [feed(shapes, seed) for seed, shapes in enumerate(given)]
    return support.export(model, *feeds[0], dynamic=axes_that_vary(feeds), **options), feeds


def assert_equal(program, model, args):
    with torch.no_grad():
        expected = support.as_onnx(model(*support.cloned(args)))
    torch.testing.assert_close(support.run(program, *args), expected, rtol=1e-4, atol=1e-4)


def equal_at(given, *, has=(), lacks=()):
    """The graph gives PyTorch's results for each feed, with no warning that it might not."""

    def decorate(model):
        def test():
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "The graph stops")
                program, feeds = exported(model, given)
            for args in feeds:
                assert_equal(program, model, args)
            operators = support.op_types(program)
            assert set(has) <= set(operators) and not set(lacks) & set(operators)

        return test

    return decorate


def stops_at_last(given, *, warning=None):
    """As `equal_at`, but the last feed stops the graph. Without a warning, PyTorch raises too."""

    def decorate(model):
        def test():
            with warnings.catch_warnings(record=True, action="always") as caught:
                program, (*feeds, last) = exported(model, given)
            said = [str(x.message) for x in caught if "The graph stops" in str(x.message)]
            assert len(said) == bool(warning) and all(warning in text for text in said), said
            for args in feeds:
                assert_equal(program, model, args)
            with pytest.raises(Exception, match=r"assumption .* at \S+\.py:\d+"):
                support.run(program, *last)
            if not warning:
                with pytest.raises((AssertionError, LookupError, RuntimeError, ValueError)):
                    model(*last)

        return test

    return decorate
