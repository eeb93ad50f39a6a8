"""The operators of `torch.special`. The mathematics is in `numerics.special`."""
