"""Finds the scales through which a causal model's prediction depends on the tokens that come after it."""

import warnings

from torch import nn

from qgrad.nn.layers.packed_parameters import listed
from qgrad.nn.products.operands import MatmulSite, OperandSite
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of


def says_it_is_causal(model: nn.Module) -> bool:
    """Whether a module has `is_causal = True`, as Hugging Face's attention layers do."""
    return any(
        vars(module).get("is_causal", getattr(type(module), "is_causal", None)) is True for module in model.modules()
    )


def warn_if_it_sees_the_future(model: nn.Module, positions: int | None) -> None:
    """For a causal model that has just made a pass, over so many `positions` if that is known."""
    if not (sites := [site for site in quantizers_of(model) if _spans_positions(site, positions)]):
        return
    names = listed([f"{site.role} of '{site.path}' ({site.forward_codec})" for site in sites])
    misaligned = any(_runs_along_positions(site, positions) for site in sites)
    is_slight = not misaligned and all(site.forward_codec and site.forward_codec.grouping == "block" for site in sites)
    advice = (
        "Only the second level of their scales does, so the effect is slight; MX formats and @token have none."
        if is_slight
        else "Its loss can then be far too low, and depends on the batch. Use a scale per token, as in int8@token, "
        "blocks along the features, or ranges that are calibrated and frozen."
    )
    if misaligned:
        advice += " Where a site's axis is that of the positions, give it another, as in Quantizer(..., axis=-1)."
    warnings.warn(
        f"This causal model sees the future, through scales that span positions: {names}. {advice}", stacklevel=1
    )


def _runs_along_positions(site: Quantizer, positions: int | None) -> bool:
    """Whether the site's axis is that of the positions. One that a layer or a call chose is told by its length."""
    codec = site.forward_codec
    if codec is None or codec.grouping is None:
        return False
    if site.seen is None or positions is None or positions < 2:
        return site.axis in (1, -2)
    shape, axes = site.seen
    if (axis := site.axis_for(codec, axes)) is None or len(shape) < 3:
        return site.axis in (1, -2)
    if axis % len(shape) < len(shape) - 1 or isinstance(site, OperandSite):
        return axis % len(shape) > 0 and shape[axis] == positions
    # Attention's scores are not masked yet when their product gives them.
    is_a_product = site.role.startswith("matmul") and site.role.endswith(".output")
    return is_a_product and codec.grouping != "channel" and shape[-2:] == (positions, positions)


def _spans_positions(site: Quantizer, positions: int | None) -> bool:
    codec, source = site.forward_codec, site.observer
    if codec is None or not site.fired or site.calibrating:
        return False
    is_along_positions = _runs_along_positions(site, positions)
    if isinstance(site, OperandSite):  # whose channels are its sums, and so tokens
        codec, source = site.codec, site.history
        is_activation = site.tensor == "input" or site.seen is not None
        spans = is_activation and (codec.shares_statistics or is_along_positions)
    else:
        spans = codec.shares_statistics or (codec.grouping == "channel") != is_along_positions
        spans = spans and not site.is_parameter and not isinstance(site, MatmulSite)
    return spans and (source is None or source.follows_the_tensor)
