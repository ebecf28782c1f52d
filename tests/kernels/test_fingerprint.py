import pytest
import torch

from qgrad.kernels import dispatch
from qgrad.kernels.backends import using


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("count", [0, 1, 1000, 70_001])
def test_it_is_the_portable_one_in_any_layout(backend, dtype, count):
    x = torch.randn(count, 2).to(dtype)[:, 0]
    actual = dispatch.fingerprint(x), dispatch.fingerprint(x.clone())
    with using("portable"):
        assert actual == (dispatch.fingerprint(x.clone()),) * 2


def test_every_swap_and_every_flipped_bit_shows():
    x = torch.arange(1.0, 25)
    variants = [x]
    for at in range(len(x)):
        for other in range(at):
            variants.append(x.clone())
            variants[-1][[at, other]] = x[[other, at]]
        for bit in range(32):
            variants.append(x.clone())
            variants[-1].view(torch.int32)[at] ^= torch.tensor(1, dtype=torch.int32) << bit
    assert len({int(dispatch.fingerprint(each)) for each in variants}) == len(variants)
