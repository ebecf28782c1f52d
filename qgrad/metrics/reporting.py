"""The one path by which every site, in a model or an optimizer, reports a tensor that it has quantized."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qgrad.codecs.base import Codec
from qgrad.codecs.coding import Coding
from qgrad.codecs.formats.kernel import KernelCodec
from qgrad.common.torch_private import never_compiled
from qgrad.kernels.random import draw_key
from qgrad.metrics import meter, occasions
from qgrad.metrics.details import SUM_TAGS
from qgrad.metrics.running_sums import SampledSums
from qgrad.metrics.site import Site
from qgrad.metrics.tally import Reading, measure, measure_round_trip

When = Literal["forward", "backward", "step", "saved"]


class Quantization(NamedTuple):
    """One call of a codec, with copies of its tensors. `key` is None if it drew none, or if the site reports none."""

    site: Site
    when: When
    codec: Codec
    x: Tensor
    quantized: Tensor
    axis: int | None
    key: int | None


# These are shared by all threads, because on an accelerator the backward pass runs in another one.
_overflow_flags: list[list[Tensor]] = []
_quantization_logs: list[list[Quantization]] = []
parameter_listeners: list[Callable[[Tensor], None]] = []
"""The functions that are shown the quantized values which a layer reads in place of a parameter."""
lossy_savers: list[object] = []
"""The active compressors of saved tensors. They must get activations, and not a recipe's quantized operands."""


def has_listeners() -> bool:
    """Whether anything listens to reports. Sites ask first, so that reporting costs nothing otherwise."""
    return bool(meter.active or _overflow_flags or parameter_listeners or _quantization_logs)


def needs_values() -> bool:
    """Whether a listener looks at a site's quantized values."""
    return bool(meter.active or _quantization_logs)


def needs_originals() -> bool:
    """Whether a backward pass must start from the layer's own tensors, so that a recipe can round none ahead."""
    return bool(lossy_savers or _quantization_logs)


def report_parameter(tensors: Sequence[Tensor]) -> None:
    """Show the listeners what a layer reads, or saves, in the place of a parameter."""
    for listener in parameter_listeners:
        for x in tensors:
            listener(x)


class EarlyReading(NamedTuple):
    """What a forward pass has measured of an operand that it rounded for the backward pass."""

    site: Site
    tag: str
    codec: Codec
    reading: Reading
    parameter: Tensor | None


@never_compiled
def record_later(early: EarlyReading) -> None:
    """Record an `EarlyReading` with the Meter, now that its backward pass has come."""
    meter.record_reading(*early, occasions.backward_pass())


def key_to_report(codec: Codec) -> int | None:
    """The key that `codec` is about to draw, if a listener wants to know it."""
    return draw_key() if _quantization_logs and codec.facts.may_draw_random_bits else None


@never_compiled
def report(
    site: Site,
    tag: str,
    when: When,
    codec: Codec,
    x: Tensor,
    quantized: Tensor,
    axis: int | None,
    *,
    parameter: Tensor | None = None,
    is_gradient: bool = False,
    in_totals: bool = True,
    key: int | None = None,
) -> None:
    """Report that `codec` has turned `x` into `quantized`.

    Args:
        parameter: The parameter that `x` is, or is the gradient of. The Meter counts it once a pass.
        is_gradient: `x` carries the loss scale, so that its overflow matters.
        in_totals: False if another site has just reported the same quantization.
    """
    if in_totals:
        for log in _quantization_logs:
            log.append(Quantization(site, when, codec, x.detach().clone(), quantized.detach().clone(), axis, key))
    if parameter is not None and when == "forward":
        report_parameter([quantized])
    if is_gradient and _overflow_flags:
        # What a scaled format clips does not depend on the gradient's size, so no loss scale could cure it.
        flag = (codec.clipped(x, axis) | x.isinf() if codec.facts.has_fixed_range else x.isinf()).any()
        for flags in _overflow_flags:
            flags.append(flag)
    if not meter.active or (when == "forward" and occasions.backward_pass() is not None):  # a checkpoint recomputes
        return
    now = {"step": occasions.OPTIMIZER_STEP, "forward": occasions.forward_pass(), "backward": occasions.backward_pass()}
    meter.record(site, tag, codec, x, quantized, axis, parameter, now.get(when), in_totals)


def report_decoding(
    site: Site, tag: str, codec: Codec, reading: Reading, parameter: Tensor, quantized: Tensor | None
) -> None:
    """Report that a packed parameter was decoded. Its `reading` was measured when it was packed."""
    if quantized is not None:
        report_parameter([quantized])
    if meter.active and occasions.backward_pass() is None:
        meter.record_reading(site, tag, codec, reading, parameter, occasions.forward_pass())


@never_compiled
def report_round_trip(
    site: Site,
    coding: Coding,
    x: Tensor,
    key: int,
    parameter: Tensor | None,
    overwrite: bool,
    before: Tensor | None = None,
) -> bool:
    """For an optimizer's site: make the round trip and `report` it in one pass, with no second tensor.

    Returns False, having done nothing, for a codec that has no such pass.

    Args:
        overwrite: The result replaces `x`.
        before: What `x` was before the step, to record the updates too.
    """
    if _quantization_logs or (measured := measure_round_trip(coding, x, key, overwrite, before)) is None:
        return False
    reading, updates = measured
    meter.record_reading(site, site.role, coding.codec, reading, parameter, occasions.OPTIMIZER_STEP)
    if updates is not None:
        meter.record_counted_updates(site, updates)
    return True


@never_compiled
def report_sums(
    site: Site, matmul: str, codec: KernelCodec, chunk: int | None, a: Tensor, b: Tensor, sums: Tensor
) -> None:
    """Report that a narrow accumulator has made `sums` of two batches of matrices, in one of a product's matmuls.

    They are measured against the float product. No tensor is stored in this format, so no size counts them.
    """
    if not (meter.active and a.numel() and b.numel()) or (matmul == "output" and occasions.backward_pass() is not None):
        return
    a, b, device = a.detach().float(), b.detach().float(), a.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
        reading = measure(codec, torch.bmm(a, b), sums.float(), None)
    sampled = SampledSums.of(a, b, codec.element(torch.float64), chunk)
    meter.record_reading(site, SUM_TAGS[matmul], codec, reading, None, None, False, sampled)


@contextmanager
def logging_quantizations() -> Iterator[list[Quantization]]:
    """Yield a list that gains each quantization inside. An optimizer reports its own only under a Meter."""
    _quantization_logs.append([])
    try:
        yield _quantization_logs[-1]
    finally:
        _quantization_logs.pop()


@contextmanager
def watching_overflows() -> Iterator[list[Tensor]]:
    """Yield a list that gains a 0-d flag for each gradient that is quantized inside: whether it overflowed."""
    _overflow_flags.append([])
    try:
        yield _overflow_flags[-1]
    finally:
        _overflow_flags.pop()
