"""`torch.linalg` and its older spellings. The algorithms are in `numerics.linalg`."""
