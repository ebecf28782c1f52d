"""The products' operations as the rest of qgrad calls them: eagerly or, in a traced graph, as operators.

`after` is the result of the `advance_histories` that a compiled graph must run first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qgrad.kernels import dispatch
from qgrad.kernels.portable.products import carrying, tensor_cores
from qgrad.kernels.products import multiply as kernels
from qgrad.kernels.products import operators
from qgrad.kernels.products.cards import TensorCore
from qgrad.kernels.products.operands import Carried, Side
from qgrad.kernels.routing import execute


def carry(x: Tensor, sides: Sequence[Side]) -> list[Carried]:
    """Round a batch of matrices into the carriers of one or two products."""
    return execute("carry", False, x, sides) if dispatch.is_plain(x) else operators.traced_carry(x, sides)


def multiply(
    a: Carried,
    b: Carried,
    bias: Tensor | None,
    shape: tuple[int, int],
    dtype: torch.dtype,
    core: TensorCore | None,
    after: Tensor | None = None,
) -> Tensor:
    """The (batch, *shape) product of `a` and the transpose of `b`, plus a (batch, columns) `bias`."""
    if dispatch.is_plain(a.values):
        return kernels.multiply(a, b, bias, shape[0], shape[1], dtype, core)
    numbers = None if core is None else [int(number) for number in core]
    bias = None if bias is None else bias.detach()
    return torch.ops.qgrad.multiply(a.values, a.scales, b.values, b.scales, bias, *shape, dtype, numbers, after)


def float_matmul(a: Tensor, b: Tensor, after: Tensor | None = None) -> Tensor:
    """`a @ b` outside autograd and in their own dtype, whatever autocast and torch's switches for TF32 say."""
    if is_dynamo_compiling():
        return torch.ops.qgrad.float_matmul(a.detach(), b.detach(), after)
    return kernels.float_matmul(a, b)


def card_sums(a: Tensor, b: Tensor, core: TensorCore, addend: Tensor | None) -> Tensor:
    """(batches, rows, depth) times (batches, depth, columns), as that tensor core adds."""
    if not (a.numel() and b.numel()):
        zeros = a.new_zeros(*a.shape[:2], b.shape[2], dtype=torch.float32)
        return zeros if addend is None else zeros + addend.detach()
    if dispatch.is_plain(a) and dispatch.is_plain(b):
        return kernels.card_sums(a, b, core, addend)
    if dispatch.takes_kernels(a) and dispatch.takes_kernels(b):
        rest = [int(number) for number in core], None if addend is None else addend.detach()
        return torch.ops.qgrad.card_sums(a.detach(), b.detach(), *rest)
    return tensor_cores.card_matmul(a, b, core, addend, None, None)


def advance_histories(
    x: Tensor, other: Tensor | None, histories: Sequence[Tensor], readers: Sequence[int], event: str
) -> Tensor:
    """See `interface.Backend`. A tensor that no history reads only tells the device."""
    if dispatch.is_plain(x):
        return operators.advance_histories(x, other, histories, readers, event)
    if dispatch.takes_kernels(x):
        return torch.ops.qgrad.advance_histories(
            x.detach(), other if other is None else other.detach(), histories, readers, event
        )
    return carrying.advance_histories(x, other, histories, readers, event)


def delayed_range(x: Tensor, maxima: Tensor, latest: Tensor, counts: bool, after: Tensor | None = None) -> Tensor:
    """The (2, 1) range that a history gives `x`: its own while there is none. If `x` counts, it raises `latest`."""
    if is_dynamo_compiling():
        return torch.ops.qgrad.delayed_range(x.detach(), maxima, latest, counts, after)
    return carrying.delayed_range(x, maxima, latest, counts)
