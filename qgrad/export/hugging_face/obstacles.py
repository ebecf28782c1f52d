"""What no folder can hold."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qgrad.codecs import Codec
from qgrad.export.baking import DRAWN, Losses
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.packing.packed_weight import is_packed
from qgrad.nn.quantizers.families import SiteFamily
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of
from qgrad.nn.rules.selection import layers_of


def obstacles_in(model: nn.Module, baked: nn.Module, losses: Losses) -> dict[str, list[str]]:
    """For `refuse`."""
    found: dict[str, list[str]] = defaultdict(list)
    for name, site in _forward_sites(model):
        codec: Any = site.forward_codec
        if name in losses.get(DRAWN, ()) if site.parameter_name and "." not in site.role else _draws(codec):
            nearest = codec.rounding_to_nearest()
            way_out = "Use a codec that does not" if nearest is codec else f"Use {nearest}"
            way_out += ", or fix one draw with qgrad.pack_weights" * bool(site.parameter_name)
            found[f"{codec} rounds at random in the forward pass. {way_out}."].append(name)
    for each in (model, baked):  # a codec saturates an infinite master, and packed ones have no values
        if names := [name for name, x in each.named_parameters() if not is_packed(x) and not x.isfinite().all()]:
            return found | {"some values are not finite. Export a checkpoint from before the run diverged.": names}
    return found


def _forward_sites(model: nn.Module) -> Iterator[tuple[str, Quantizer]]:
    for layer in layers_of(model):
        module, seen = layer.module, set()
        parts: list[Any] = [child for child in module.children() if isinstance(child, Quantizer)]
        parts += module.quantizers.values() if isinstance(module, QuantizedLayer) else ()
        for part in (part for part in parts if not part._is_off):
            # A family's sites may be yet to be made, from its templates.
            owners = [part, *(part.templates.values() if isinstance(part, SiteFamily) else ())]
            for site in (site for owner in owners for site in quantizers_of(owner) if site.forward_codec is not None):
                if (name := f"{layer.paths[0]}.{site.parameter_name or site.role}".lstrip(".")) not in seen:
                    seen.add(name)
                    yield name, site


def _draws(codec: Codec) -> bool:
    if not codec.may_draw_random_bits or codec.rounding_to_nearest() is not codec:
        return codec.may_draw_random_bits
    x = torch.randn(4, 64)  # a user's codec need not declare it
    try:
        return not torch.equal(codec(x, 1), codec(x, 2))
    except (RuntimeError, ValueError, IndexError):  # it is made for another shape
        return False
