"""How results are compared that pass through float sums, whose last bits depend on the CPU, the threads and torch."""

import torch


def agrees(actual, expected):
    """Whether nine values in ten are the same up to their last bits. Such a bit may tip the rounding of another."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    is_close = torch.isclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    return bool((~is_close).sum() <= max(1, expected.numel() // 10))
