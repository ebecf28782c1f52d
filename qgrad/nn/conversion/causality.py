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


def warn_if_it_sees_the_future(model: nn.Module) -> None:
    """For a causal model that has just made a pass."""
    if not (sites := [site for site in quantizers_of(model) if _spans_positions(site)]):
        return
    names = listed([f"{site.role} of '{site.path}' ({site.forward_codec})" for site in sites])
    is_slight = all(
        site.forward_codec and site.forward_codec.grouping == "block" and site.axis is None for site in sites
    )
    advice = (
        "Only the second level of their scales does, so the effect is slight; MX formats and @token have none."
        if is_slight
        else "Its loss can then be far too low, and depends on the batch. Use a scale per token, as in int8@token, "
        "blocks along the features, or ranges that are calibrated and frozen."
    )
    warnings.warn(
        f"This causal model sees the future, through scales that span positions: {names}. {advice}", stacklevel=1
    )


def _spans_positions(site: Quantizer) -> bool:
    codec, source = site.forward_codec, site.observer
    if codec is None or not site.fired or site.is_parameter or site.calibrating:
        return False
    if isinstance(site, OperandSite):  # whose channels are its sums, and so tokens
        codec, source = site.codec, site.history
        spans = site.tensor == "input" and codec.shares_statistics
    else:
        is_along_positions = codec.grouping is not None and site.axis in (1, -2)
        spans = codec.shares_statistics or (codec.grouping == "channel") != is_along_positions
        spans = spans and not isinstance(site, MatmulSite)
    return spans and (source is None or source.follows_the_tensor)
