"""Codes of any width to and from bytes. The width is a run-time number."""

import triton.language as tl

from qgrad.kernels.triton.runtime import device_function


@device_function
def _low_bits(codes: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return (tl.where(mask, codes, 0).to(tl.uint32) << (32 - bits).to(tl.uint32) >> (32 - bits).to(tl.uint32)).to(
        tl.uint64
    )


@device_function
def store_octets(
    data: tl.tensor,
    end: tl.tensor,
    codes: tl.tensor,
    index: tl.tensor,
    bits: tl.tensor,
    mask: tl.tensor,
    octet_mask: tl.tensor,
) -> None:
    """Write the `bits` bytes of each eight codes along the last axis, whose `index` starts at a multiple of 8.

    `octet_mask` covers all eight where `mask` covers the first. `end` is the length of the section.
    """
    octets = tl.reshape(_low_bits(codes, bits, mask), (codes.numel // 8, 8))
    lane, byte = tl.arange(0, 8)[None, :], 0 * bits
    while byte < bits:  # 64 bits at a time
        shift = lane * bits - 8 * byte
        moved = tl.where(shift < 0, octets >> ((0 - shift) & 63).to(tl.uint64), octets << (shift & 63).to(tl.uint64))
        word = tl.sum(tl.where((shift > -64) & (shift < 64), moved, 0), 1, keep_dims=True)
        own = tl.reshape((word >> (8 * lane).to(tl.uint64)).to(tl.uint8), codes.shape)
        offset = (index >> 3) * bits + byte + (index & 7)
        tl.store(data + offset, own, octet_mask & (byte + (index & 7) < bits) & (offset < end))
        byte += 8


@device_function
def scatter_codes(
    data: tl.tensor, start: tl.tensor, codes: tl.tensor, index: tl.tensor, bits: tl.tensor, mask: tl.tensor
) -> None:
    """Write codes in any order into a zeroed section from byte `start` on. `data` is aligned and whole words long."""
    first_bit = tl.cast(start, tl.int64) * 8 + index.to(tl.int64) * bits
    moved = _low_bits(codes, bits, mask) << (first_bit & 31).to(tl.uint64)
    pointers = data.to(tl.pointer_type(tl.int32)) + (first_bit >> 5)
    lower, upper = moved.to(tl.int32), (moved >> 32).to(tl.int32)
    tl.atomic_or(pointers, lower, lower != 0, sem="relaxed")
    tl.atomic_or(pointers + 1, upper, upper != 0, sem="relaxed")


@device_function
def load_codes(data: tl.tensor, index: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The int32 codes at `index`, and zeros outside the mask."""
    first_bit = (index & 7).to(tl.int32) * bits
    pointers, skipped = data + (index >> 3) * bits + (first_bit >> 3), first_bit & 7
    codes = tl.load(pointers, mask, 0).to(tl.int32) >> skipped
    byte, spanned = 0 * bits + 1, bits + 8 - tl.minimum(bits & (0 - bits), 8)  # the most bits from a byte's start
    while 8 * byte < spanned:
        more = tl.load(pointers + byte, mask & (8 * byte < skipped + bits), 0).to(tl.int32)
        codes = codes | (more << ((8 * byte - skipped) & 31))
        byte += 1
    return _low_bits(codes, bits, mask).to(tl.int32)
