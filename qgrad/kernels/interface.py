"""What a back end is: a module with these operations, all of which give the portable one's bits."""

import inspect
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from qgrad.kernels.formats import Element, Float, Smaq
from qgrad.kernels.layout import Grouping
from qgrad.kernels.products.cards import TensorCore
from qgrad.kernels.products.operands import Carried, Side
from qgrad.kernels.steps import Batch


class KernelFailure(RuntimeError):
    """A kernel did not compile or launch. It has written nothing, so another back end can take over."""


class Backend(Protocol):
    """The operations. An argument's name means the same in each, which `operators` and `probe` rely on.

    - `x` is a non-empty float tensor of any strides. A result of its shape has the strides of `empty_like(x)`.
    - `key` fixes the random bits, if the rounding is stochastic.
    - `given` is a (2, groups) tensor of how far each group reaches under zero and over it, to derive the scales from
      in place of the values. Or it is a result of `find_scales`, whose scales are then used as they are.
    - `data` is packed bytes, which decode to a contiguous tensor of `shape` and `dtype`.
    """

    NAME: str

    def supports(self, operation: str, device: torch.device, in_float64: bool) -> bool:
        """Whether it runs `operation` on that device, for values or a format that need float64 or not."""

    def round_values(
        self, x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
    ) -> Tensor:
        """The round trip."""

    def overwrite(
        self, x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
    ) -> None:
        """The round trip, in place."""

    def round_and_find_clipped(
        self, x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`round_values` and `find_clipped` together."""

    def find_clipped(self, x: Tensor, element: Element, grouping: Grouping | None, given: Tensor | None) -> Tensor:
        """A mask of the values out of range."""

    def encode(
        self, x: Tensor, element: Element, key: int | Tensor, grouping: Grouping | None, given: Tensor | None
    ) -> tuple[Tensor, bool | Tensor]:
        """The packed bytes, in the order of `Element.section_bits`, and whether some value had no code."""

    def decode(
        self,
        data: Tensor,
        element: Element,
        grouping: Grouping | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        out: Tensor | None,
    ) -> Tensor:
        """The values of packed bytes. It may put them into `out`, float32 CPU memory for as many."""

    def mark_invalid(self, x: Tensor, invalid: Tensor) -> None:
        """Fill the decoded, contiguous `x` with NaN if the 0-d flag is set. It is never traced."""

    def find_scales(self, x: Tensor, element: Element, grouping: Grouping, given: Tensor | None) -> Tensor:
        """The scales that `x` is rounded under, as a (3, groups) float32 tensor.

        Its rows are each scale as it is stored (a float32 or an 8-bit code), the zero points, and the tensor's scale.
        """

    def mean_magnitudes(self, x: Tensor, grouping: Grouping) -> Tensor:
        """The float32 mean of each group's finite magnitudes."""

    def pack_codes(self, codes: Tensor, bits: int) -> Tensor:
        """The low `bits` of each integer, back to back: the first takes the lowest bits of the first byte."""

    def unpack_codes(self, data: Tensor, bits: int, count: int) -> Tensor:
        """`count` codes of fewer than 32 bits, as int32."""

    def fingerprint(self, codes: Tensor, key: int | Tensor) -> Tensor:
        """The int64 of `portable/fingerprint.py`, for 16-bit or 32-bit integers."""

    def smaq_round(self, x: Tensor, smaq: Smaq, key: int | Tensor) -> Tensor:
        """SmaQ's round trip."""

    def smaq_clipped(self, x: Tensor, smaq: Smaq) -> Tensor:
        """A mask of the values beyond the outlier threshold."""

    def smaq_counts(self, x: Tensor, smaq: Smaq) -> Tensor:
        """How many values are outliers, and how many escapes, as two int64s."""

    def smaq_encode(self, x: Tensor, smaq: Smaq, key: int | Tensor) -> Tensor:
        """The statistics, the low `main_bits` of every code, the rest of the outliers' codes, then the escapes.

        The length depends on the data, so this and `smaq_decode` wait for the device.
        """

    def smaq_decode(self, data: Tensor, smaq: Smaq, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The values of bytes that hold at least the main bits. Raises `WrongLength` if the rest does not fit."""

    def s2fp8_round(self, x: Tensor, element: Float, key: int | Tensor) -> Tensor:
        """S2FP8's round trip. `element` is e5m2 in the rounding mode wanted."""

    def s2fp8_encode(self, x: Tensor, element: Float, key: int | Tensor) -> Tensor:
        """The float32s a and b, then the e5m2 codes."""

    def s2fp8_decode(self, data: Tensor, element: Float, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The values of packed bytes."""

    def hadamard(self, x: Tensor, width: int, axis: int, key: int | Tensor) -> Tensor:
        """The transform of `portable/hadamard.py` along axis -1 or -2, contiguous and in at least float32.

        Zeros fill up the last run of `width` values, and the result keeps it. `key` fixes the signs.
        """

    def matmul(
        self, a: Tensor, b: Tensor, element: Element, held: Element, chunk: int | None, key: int | Tensor
    ) -> Tensor:
        """(batches, rows, depth) times (batches, depth, columns), with running sums in a narrow format.

        `element` is that format for float64, and `held` for the dtype of `a`, which the result has.
        """

    def card_matmul(
        self,
        a: Tensor,
        b: Tensor,
        core: TensorCore,
        addend: Tensor | None,
        a_scales: Tensor | None,
        b_scales: Tensor | None,
    ) -> Tensor:
        """(batches, rows, depth) times (batches, depth, columns), as `portable/products/tensor_cores.py` adds.

        The factors are float8, 16-bit floats, or float32s that TF32 holds. The sums begin at the float32 `addend`. If
        the core promotes, each span's sum may be scaled, by (batches, rows, spans) and (batches, spans, columns).
        """

    def carry(self, x: Tensor, sides: Sequence[Side]) -> list[Carried]:
        """The roundings of a batch of matrices for one or two products, as `products/operands.py` lays them out."""

    def advance_histories(
        self, x: Tensor, other: Tensor | None, histories: Sequence[Tensor], readers: Sequence[int], event: str
    ) -> Tensor:
        """Take histories of delayed scaling through an event: begin, end, begin_and_end (of a step) or none.

        `histories` has the maxima, the latest maximum and the flag of an ended step of each. Its reader is 0 for `x`, 1
        for `other`, or -1. The result has each reader's range: the negated largest of the maxima or, without any, the
        matrix's own largest finite magnitude.
        """

    def scale_sums(
        self, sums: Tensor, a_scales: Tensor | None, b_scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """The contiguous result of (batches, rows, columns) sums, float32 or whole.

        Scales are 0-d, or (batches, rows) and (batches, columns). The bias is (batches, columns).
        """

    def fused_step(self, batch: Batch) -> None:
        """One optimizer step of several parameters, in place; see `portable/steps.py`. It is never traced."""

    def tally(self, x: Tensor, coded: Tensor, clipped: Tensor) -> Tensor:
        """The Meter's statistics, as float64s in the order of the fields of `Tally` from `clipped` on."""


PARAMETERS = {
    name: tuple(inspect.signature(member).parameters)[1:]
    for name, member in vars(Backend).items()
    if not name.startswith("_") and name != "supports"
}
"""The names of each operation's arguments."""

KEY_PLACES = {name: own.index("key") if "key" in own else None for name, own in PARAMETERS.items()}
"""Where among an operation's arguments its key stands."""

OF_PRODUCTS = ("card_matmul", "carry", "advance_histories", "scale_sums")
"""The operations whose miniatures and operators are in `products/`."""

TRACED = tuple(name for name in PARAMETERS if name not in ("fused_step", "mark_invalid", *OF_PRODUCTS))
"""The others that a graph can hold."""
