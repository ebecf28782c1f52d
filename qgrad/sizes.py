"""Sizes that may depend on the data, and then stay on its device until someone needs the number."""

from torch import Tensor


def whole_bytes(bits: int | Tensor) -> int | Tensor:
    """The bytes that hold `bits`."""
    return ((bits.long() if isinstance(bits, Tensor) else int(bits)) + 7) // 8
