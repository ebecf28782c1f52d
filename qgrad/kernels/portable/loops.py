"""What differs between the portable and the native back end in the steps around ordered sums, which they share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Loops(NamedTuple):
    """Each is the portable function of that name, or its native twin."""

    piece_length: Callable[[int], int]
    moments: Callable[[Tensor, bool], Tensor]
