"""The extension's own checks, below those that Python makes first."""

import os

import pytest
import torch

import qgrad
from qgrad.kernels.layout import Groups, groups_of
from qgrad.kernels.random import random_words


@pytest.mark.parametrize("name", ["q3.3", "uint4@16", "nvfp4", "nf4"])
def test_every_length_is_checked(native, monkeypatch, name):
    from qgrad.kernels.native import calls

    codec, x = qgrad.codec(name), torch.randn(4, 100)
    data, grouping = codec.encode(x).data, codec.grouping_of(x.shape, None)
    with pytest.raises(ValueError, match="wrong length"):
        calls.decode(data[:-1], codec.element(), grouping, x.shape, x.dtype, None)
    if grouping is not None:
        with pytest.raises(ValueError, match="qgrad kernel"):
            calls.round_values(x, codec.element(), 0, grouping, torch.ones(1))
        groups = groups_of(x.shape, codec.scale, None)
        for wrong in (
            groups._replace(total=3),
            groups._replace(length=101),
            groups._replace(block=0),
            Groups(2**40, 2**40, 1, 1, 1),
        ):
            monkeypatch.setattr(calls, "groups_in", lambda *_, wrong=wrong: wrong)
            with pytest.raises(ValueError, match="qgrad kernel"):
                calls.round_values(x, codec.element(), 0, grouping, None)
        with pytest.raises((ValueError, TypeError)):
            calls.round_values(x, codec.element(), 0, None, None)


def test_a_layout_must_cover_its_tensor(native):
    from qgrad.kernels.native.memory import in_memory

    x, record = torch.ones(12), qgrad.codec("q3.3").element().record
    for matrix in ((5, 2), (2, 0), (2, -6), (2**40, 2**40)):
        with pytest.raises(ValueError, match="qgrad kernel"):
            native.round_values(12, 0, 1, record, *in_memory(x, 0, matrix), x.data_ptr(), x.nbytes)


def test_a_matmul_checks_its_lengths_and_its_format(native):
    from qgrad.kernels.native import matmul

    a, element = torch.ones(2, 3, 4), qgrad.codec("fp16").element(torch.float64)
    for b in (torch.ones(2, 5, 6), torch.ones(1, 4, 6)):
        with pytest.raises(ValueError, match="wrong length"):
            matmul(a, b, element, element, None, 0)
    for name in ("int8", "nf4"):
        with pytest.raises(ValueError, match="qgrad kernel"):
            matmul(a, a.mT, qgrad.codec(name).element(), element, None, 0)
    with pytest.raises(ValueError, match="out of range"):
        native.matmul(0, 0, 1, element.record, 2**40, 2**40, 1, 1, 0, -1.0, 1.0, *[0] * 6)


def test_malformed_calls_raise(native):
    record = qgrad.codec("nf4").element().record
    for arguments in [
        (),
        (4, 0, 1, b""),
        (4, 0, 1, record[:-4]),
        (-1, 0, 1, record),
        ("4",),
        (4, 0, 1, b"\xff" * 68, 8, 16, 8, 16),
    ]:
        for kernel in (
            native.round_values,
            native.encode,
            native.decode,
            native.matmul,
            native.moments,
            native.hadamard,
            native.tally,
            native.smaq_round,
            native.smaq_encode,
            native.smaq_decode,
            native.s2fp8_round,
            native.tally_round_trip,
            native.count_updates,
            native.unpack_codes,
        ):
            with pytest.raises((ValueError, TypeError, OverflowError)):
                kernel(*arguments)


@pytest.mark.skipif("QGRAD_TEST_HUGE" not in os.environ, reason="takes 10 GB; `make test-huge` runs it")
def test_past_2_to_the_31_values(native):
    x, tail = torch.zeros(2**31 + 4096), torch.randn(4096)
    x[2**31 :] = tail
    for name in ("int4@64", "int2"):
        packed = qgrad.codec(name).encode(x)
        assert torch.equal(packed.data[-1024:], qgrad.codec(name).encode(tail).data[-1024:])
    del x
    x = packed.decode()
    assert torch.equal(x[2**31 :], qgrad.codec("int2")(tail))
    qgrad.codec("q8.0:sr").overwrite(x.fill_(0.5), key=3)
    assert torch.equal(x[2**31 :] == 1, random_words(3, torch.arange(2**31, len(x))) < 2**31)
