"""Pieces that are cut where `piece_multiple` allows get the whole tensor's values and bytes."""

import itertools
from dataclasses import dataclass

import pytest
import torch

import qgrad
from qgrad.codecs.coding import Coding
from qgrad.codecs.formats.integer import Integer
from qgrad.codecs.pieces import cut, piece_multiple, placed
from qgrad.kernels.random import key_from

CASES = [(name, None) for name in ("q2.3:sr", "bf16", "int3@5:sr", "uint3@5", "mxfp4:sr", "sign@15", "nf4@10")]
CASES += [("int3@channel:sr", 0), ("uint5@channel", None), ("uint3@2:sr", 1), ("int3@2", 0), ("sign@channel", 0)]


@pytest.mark.parametrize(("name", "axis"), CASES)
@pytest.mark.parametrize("shape", [(71, 5), (71, 1), (71, 3, 5)])
def test_pieces_get_the_wholes_bits(name, axis, shape):
    coding, x, key = Coding(qgrad.codec(name), axis), torch.randn(shape), 7
    whole, multiple, row = coding.encode(x, key), piece_multiple(coding, shape), x[0].numel()
    allowed = [at for at in range(1, len(x)) if at * row % multiple == 0]
    total = torch.zeros_like(whole.data)
    for first, last in itertools.pairwise([0, 0, allowed[0], allowed[-1], len(x)]):
        start = first * row
        piece = coding.encode(x[first:last], key_from(key, start))
        assert torch.equal(piece.decode().flatten(), whole.decode().view(shape)[first:last].flatten())
        assert torch.equal(cut(whole, start, piece.shape).data, piece.data)
        total += placed(piece, start, whole.shape).data
    assert torch.equal(total, whole.data)


def test_what_needs_the_whole():
    @dataclass(frozen=True)
    class Centred(Integer):
        def round_trip(self, x, key, axis):
            return super().round_trip(x - x.mean(), key, axis)

    codings = [Coding(qgrad.codec(name)) for name in ("int8@tensor", "nvfp4", "smaq", "s2fp8", Centred(scale=4))]
    assert not any(piece_multiple(each, (8, 8)) for each in [*codings, Coding(qgrad.codec("int8@channel"), 1)])
    assert piece_multiple(Coding(qgrad.codec("int8@channel"), 0), (8,)) is None
