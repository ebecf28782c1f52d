"""SmaQ's statistics, codes and bytes.

A code's lowest bit flags an outlier, the next is the sign, and the rest are the magnitude. The main range's
negative zero is never needed, so it marks an escape: a value that is stored whole. `statistics` holds the
mean and the standard deviation.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qgrad.kernels.formats import HEADER_BYTES, LARGEST_SCALE, SMALLEST_SCALE, Smaq, WrongLength
from qgrad.kernels.layout import laid_out_like
from qgrad.kernels.portable.elements.rounding import round_magnitude
from qgrad.kernels.portable.loops import Loops
from qgrad.kernels.portable.packing import pack_codes, pack_floats, unpack_codes, unpack_floats
from qgrad.kernels.portable.pieces import joined, piece_length, pieces, spans
from qgrad.kernels.portable.statistics import LOOPS, moments_of_pieces
from qgrad.kernels.random import Noise, random_words

ESCAPE = 2


def codes(x: Tensor, smaq: Smaq, statistics: Tensor, noise: Noise) -> Tensor:
    """The codes of a float32 tensor."""
    z = (x - statistics[0]) / statistics[1]
    size = z.abs()
    outlier = size > smaq.main_threshold
    excess = ((size - smaq.main_threshold) * smaq.per_outlier_step).clamp(max=smaq.outlier_codes)
    steps = torch.where(outlier, excess, (size * smaq.per_main_step).clamp(max=smaq.main_codes))
    coded = size <= (smaq.outlier_threshold if smaq.escapes else math.inf)
    unsigned = (torch.where(coded, round_magnitude(steps, z, smaq, noise), 0.0).int() << 2) | outlier.int()
    return torch.where(coded, torch.where((z < 0) & (unsigned != 0), unsigned | 2, unsigned), ESCAPE)


def values(codes: Tensor, smaq: Smaq, statistics: Tensor) -> Tensor:
    """What codes other than ESCAPE stand for."""
    whole = (codes >> 2).float()
    size = torch.where(codes & 1 == 1, whole * smaq.outlier_step + smaq.main_threshold, whole * smaq.main_step)
    y = torch.where(codes & 2 == 2, -size, size) * statistics[1] + statistics[0]
    if smaq.keeps_positive:
        y = torch.maximum(y, torch.where(statistics[1] > SMALLEST_SCALE, statistics[1] * smaq.main_step, 0.0))
    return y.clamp(smaq.low, smaq.high)


def rounded(x: Tensor, smaq: Smaq, statistics: Tensor, noise: Noise) -> Tensor:
    """The round trip of a float32 tensor."""
    found = codes(x, smaq, statistics, noise)
    return torch.where(found == ESCAPE, _escaped(x, smaq), values(found, smaq, statistics))


def _escaped(x: Tensor, smaq: Smaq) -> Tensor:
    return x.clamp(min=0) if smaq.low == 0 else x


def _floats(loops: Loops, x: Tensor) -> Iterator[tuple[int, Tensor]]:
    return ((start, piece.float()) for start, piece in pieces(x, loops.piece_length(x.numel())))


def statistics_of(loops: Loops, x: Tensor, smaq: Smaq) -> Tensor:
    """The mean and the standard deviation of the finite values, in float32."""
    size, used = x.numel(), smaq.sampled_count(x.numel())
    if used < size:
        # One from each stretch, at places that depend on no key, so that the size depends on none either.
        stretches = torch.arange(used, device=x.device)
        x = (
            x.detach()
            .reshape(-1)
            .index_select(0, stretches * size // used + random_words(0, stretches) % (size // used))
        )
    count, total, squares = moments_of_pieces(loops, (piece for _, piece in _floats(loops, x)), used)
    mean = total / count.clamp(min=1)
    if smaq.range_std:
        ends = [[_largest(piece), _largest(-piece)] for _, piece in _floats(loops, x)]
        high, low = (torch.stack(list(side)).amax().double() for side in zip(*ends, strict=True))
        deviation = (high + low) * smaq.deviations_per_range(size)
    else:
        deviation = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1)).sqrt()
    return torch.stack([mean, deviation.clamp(SMALLEST_SCALE, LARGEST_SCALE)]).float() + 0.0  # no negative zero


def _largest(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), x, -math.inf).amax()


def round_trip(x: Tensor, smaq: Smaq, key: int | Tensor) -> Tensor:
    """The decoded values."""
    wide = x.detach().float()
    return laid_out_like(rounded(wide, smaq, statistics_of(LOOPS, wide, smaq), Noise(key)), x)


def clipped(loops: Loops, x: Tensor, smaq: Smaq) -> Tensor:
    """A mask of the values beyond the outlier threshold."""
    mean, deviation = statistics_of(loops, x, smaq)
    return laid_out_like(((x.detach().float() - mean) / deviation).abs() > smaq.outlier_threshold, x, torch.bool)


def _count(found: Tensor) -> Tensor:
    return torch.stack([(found & 1).count_nonzero(), (found == ESCAPE).count_nonzero()])


def counts(x: Tensor, smaq: Smaq) -> Tensor:
    """The outliers and the escapes."""
    statistics = statistics_of(LOOPS, x, smaq)
    parts = [_count(codes(piece, smaq, statistics, Noise(0))) for _, piece in _floats(LOOPS, x)]
    return torch.stack(parts).sum(0)


def encode(x: Tensor, smaq: Smaq, key: int | Tensor) -> Tensor:
    """The packed bytes."""
    statistics, more_bits = statistics_of(LOOPS, x, smaq), smaq.outlier_bits - smaq.main_bits
    main, further, escapes = [], [], []
    for start, piece in _floats(LOOPS, x):
        found = codes(piece, smaq, statistics, Noise(key, start))
        main.append(pack_codes(found, smaq.main_bits))
        further.append((found[(found & 1).bool()] >> smaq.main_bits).to(torch.uint8 if more_bits <= 8 else torch.int32))
        escapes.append(pack_floats(_escaped(piece[found == ESCAPE], smaq)))
    rest = [pack_codes(torch.cat(further), more_bits)] if more_bits else []
    return torch.cat([pack_floats(statistics), *main, *rest, *escapes])


def decode(data: Tensor, smaq: Smaq, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The values of packed bytes."""
    count, bits, more_bits = math.prod(shape), smaq.main_bits, smaq.outlier_bits - smaq.main_bits
    places = list(spans(count, piece_length(count)))

    def main_codes(start: int, stop: int) -> Tensor:
        return unpack_codes(data[HEADER_BYTES:][start * bits // 8 : (stop * bits + 7) // 8], bits, stop - start)

    first = main_codes(*places[0])
    tallies = torch.stack([_count(main_codes(*span) if span[0] else first) for span in places])
    outliers, escapes = tallies.T.tolist()
    main_end, further_end, end = smaq.section_ends(count, sum(outliers), sum(escapes))
    if len(data) != end:
        raise WrongLength(end)
    further = unpack_codes(data[main_end:further_end], more_bits, sum(outliers)) if more_bits else None
    statistics, whole = unpack_floats(data[:HEADER_BYTES]), unpack_floats(data[further_end:]).split(escapes)

    def parts() -> Iterator[Tensor]:
        for at, span in enumerate(places):
            found = main_codes(*span) if at else first
            escaped = (found == ESCAPE).nonzero().flatten()
            if further is not None:
                found.index_add_(0, (found & 1).nonzero().flatten(), further.split(outliers)[at] << bits)
            yield values(found, smaq, statistics).index_copy_(0, escaped, whole[at]).to(dtype)

    return joined(parts(), count).view(shape)
