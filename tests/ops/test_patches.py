import pytest
import torch
import torch.nn.functional as F

from tests.support import DYNAMIC, EXACT, check

IMAGE = [{0: DYNAMIC, 2: DYNAMIC, 3: DYNAMIC}]


@pytest.mark.parametrize(
    ("dtype", "opset"), [(torch.float32, 20), (torch.float32, 14), (torch.complex128, 20)]
)
def test_patches_are_cut_and_summed_at_any_size(dtype, opset):
    settings = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 2), "stride": (2, 3)}

    def model(x):
        patches = F.unfold(x, **settings)
        return patches, F.fold(patches, x.shape[-2:], **settings)

    sizes = [(2, 3, 9, 8), (1, 3, 1, 1), (3, 3, 4, 13), (0, 3, 4, 4)]
    first, *others = (torch.randn(size, dtype=dtype) for size in sizes)
    check(model, first, replay=[(x,) for x in others], dynamic=IMAGE, opset_version=opset)


def test_shuffles_move_whole_range_integers():
    def model(x):
        shuffled = F.pixel_shuffle(x, 3)
        return shuffled, F.pixel_unshuffle(shuffled + 1, 3), F.channel_shuffle(x, 2)

    sizes = [(2, 18, 4, 5), (1, 18, 1, 1)]
    first, *others = (torch.randint(-(2**62), 2**62, size) for size in sizes)
    check(model, first, replay=[(x,) for x in others], dynamic=IMAGE, **EXACT)
