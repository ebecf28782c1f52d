import dataclasses
import math

import pytest
import torch
from support import EVERY_CODEC

import qgrad
from qgrad.kernels import dispatch

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("bits", range(1, 33))
def test_codes_lie_back_to_back(bits):
    for count in (1, 13, 2051):
        codes = torch.randint(2 ** min(bits, 31), (count,))
        stream = sum(code << (at * bits) for at, code in enumerate(codes.tolist()))
        data = dispatch.pack_codes(codes, bits)
        assert bytes(data.tolist()) == stream.to_bytes(math.ceil(count * bits / 8), "little")
        assert dispatch.unpack_codes(data, bits, count).tolist() == codes.tolist()


def test_the_layout_is_scales_then_zero_points_then_codes():
    data = qgrad.codec("uint4").encode(torch.tensor([-2.0, 0, 28])).data
    assert data.tolist() == [0, 0, 0, 0x40, 1, 0x10, 0x0F]


@pytest.mark.parametrize(
    ("name", "has_nan"),
    [
        ("q4.4", False),
        ("int8", False),
        ("mxfp4", False),
        ("nf4", False),
        ("dyn8", False),
        ("sign", False),
        ("e4m3", True),
        ("mxfp8", True),
        ("smaq:clip", True),
        ("s2fp8", True),
    ],
)
def test_nan_is_never_hidden(name, has_nan):
    x = torch.randn(5000).index_fill(0, torch.tensor(4999), math.nan)
    assert qgrad.codec(name).encode(x).decode().isnan().sum() == (1 if has_nan else 5000)


@pytest.mark.parametrize("spec", EVERY_CODEC, ids=lambda spec: str(spec)[:30])
def test_a_damaged_packed_raises(spec):
    packed = qgrad.codec(spec).encode(torch.randn(9, 50))
    for change in (
        {"data": packed.data[:-1]},
        {"data": packed.data[:0]},
        {"data": torch.cat([packed.data, packed.data[:1]])},
        {"data": packed.data.int()},
        {"shape": (9, 500)},
        {"shape": (2**40, 2**20)},
        {"shape": (-9, -50)},
        {"dtype": torch.int32},
        {"codec": qgrad.codec("q9.2")},
    ):
        with pytest.raises(ValueError, match="Packed"):
            dataclasses.replace(packed, **change).decode()


@pytest.mark.parametrize("spec", EVERY_CODEC, ids=lambda spec: str(spec)[:30])
def test_any_bytes_of_the_right_length_are_safe_to_decode(spec):
    packed = qgrad.codec(spec).encode(torch.randn(9, 250))
    noise = dataclasses.replace(packed, data=torch.randint_like(packed.data, 256))
    try:
        assert noise.decode().shape == (9, 250)
    except ValueError:
        assert "smaq" in str(spec)  # its length depends on its codes


@pytest.mark.parametrize("name", ["e3m2", "uint3@7", "nvfp4", "smaq"])
def test_the_meter_reports_the_packed_size(name):
    x = torch.randn(33, 50)
    with qgrad.Meter() as meter:
        qgrad.Quantizer(name)(x)
    assert 0 <= 8 * qgrad.codec(name).encode(x).nbytes - meter.summary()["compression/new_size"] < 16
