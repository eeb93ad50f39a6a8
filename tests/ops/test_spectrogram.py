import pytest
import torch

from tests.support import DYNAMIC, check, op_types

pytestmark = pytest.mark.filterwarnings("ignore:A window was not provided", "ignore:The length of")
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hop_length": 20, "normalized": True, "pad_mode": "constant"},
        {"win_length": 11, "onesided": False, "pad_mode": "circular"},
        {"win_length": 12, "center": False, "align_to_window": True},
        {"n_fft": 15, "hop_length": 1, "center": False},
    ],
    ids=str,
)
def test_stft_options_at_any_length(options, dtype):
    options = {"n_fft": 16, "return_complex": True, **options}
    window = torch.rand(options.get("win_length", options["n_fft"]), dtype=dtype)
    check(
        lambda x, window: (torch.stft(x, window=window, **options), torch.stft(x[0], **options)),
        torch.randn(2, 64, dtype=dtype),
        window,
        replay=[(torch.randn(size, dtype=dtype), window) for size in [(1, 16), (3, 91)]],
        dynamic=[{0: DYNAMIC, 1: DYNAMIC}, None],
    )


@pytest.mark.parametrize(("n_fft", "convolutions"), [(400, 2), (600, 0), (2048, 0)])
def test_stft_at_real_sizes(n_fft, convolutions):
    def model(x):
        return torch.stft(x, n_fft, 160, window=torch.hann_window(n_fft), return_complex=True)

    types = op_types(check(model, torch.randn(2, 4321), threads=4, **CLOSE))
    assert types["Conv"] == convolutions
    assert not {"DFT", "STFT"} & set(types)


@pytest.mark.parametrize(
    ("bins", "options"),
    [
        (9, {}),
        (9, {"hop_length": 5, "normalized": True, "center": False}),
        (9, {"win_length": 11, "length": 8}),
        (9, {"length": 60}),
        (8, {"n_fft": 15, "hop_length": 1}),
        (16, {"onesided": False}),
        (16, {"onesided": False, "return_complex": True}),
        (513, {"n_fft": 1024}),
    ],
    ids=str,
)
def test_istft_options_at_any_length(bins, options):
    options = {"n_fft": 16, **options}
    window = 0.5 + torch.rand(options.get("win_length", options["n_fft"]))
    first, *others = (
        (torch.randn(batch, bins, count, dtype=torch.complex64), window)
        for batch, count in [(2, 7), (1, 2), (3, 12)]
    )
    check(
        lambda z, window: torch.istft(z, window=window, **options),
        *first,
        replay=others,
        dynamic=[{0: DYNAMIC, 2: DYNAMIC}, None],
    )
