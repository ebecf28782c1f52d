"""Decides, for each weight, whether it is packed, baked or in float."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from qgrad.codecs import Packed
from qgrad.export.hugging_face.activations import CodedInput, coded_input
from qgrad.export.hugging_face.forms import FP8, Form, NoForm, form_of
from qgrad.export.stored_weights import as_the_matmul_reads
from qgrad.nn.layers.adapters import BASE, is_adapter
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.packed_parameters import storage_at
from qgrad.nn.rules.selection import layers_of


@dataclass(frozen=True)
class PackedLayer:
    """A Linear whose weight is packed."""

    codec: str
    form: Form
    input: CodedInput | None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """What takes the place of `weight`, by name."""
        return self.form.tensors | (self.input.tensors if self.input else {})

    @property
    def scheme(self) -> dict[str, Any]:
        """Its config group, without the targets."""
        inputs = self.input.arguments if self.input else None
        return {"format": self.form.format, "weights": self.form.arguments, "input_activations": inputs}


@dataclass
class Contents:
    """What the folder is to hold.

    Attributes:
        model: The baked one.
        packed: By the layer's path.
        baked: By the reason, the coded parameters that are stored as floats.
        in_float: The matrices that no codec touches.
        adapted: The layers whose adapters were added to their weights.
    """

    model: Any
    packed: dict[str, PackedLayer] = field(default_factory=dict)
    baked: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    in_float: list[str] = field(default_factory=list)
    adapted: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        """The one that the folder asks to be loaded in."""
        return torch.bfloat16 if any(layer.form.needs_bfloat16 for layer in self.packed.values()) else self.model.dtype

    @property
    def schemes(self) -> list[tuple[dict[str, Any], list[str]]]:
        """Each config group, with its layers."""
        groups: dict[str, tuple[dict[str, Any], list[str]]] = {}
        for path, layer in self.packed.items():
            groups.setdefault(repr(layer.scheme), (layer.scheme, []))[1].append(path)
        return list(groups.values())

    def bake_all(self, why: str) -> None:
        """Pack nothing after all."""
        for path, layer in self.packed.items():
            self.baked[f"{layer.codec}: {why}"].append(f"{path}.weight")
        self.packed = {}


def plain_path(path: str) -> str:
    """Where a layer is once peft's wrappers are gone."""
    return path.removeprefix("base_model.model.").replace(f".{BASE}", "").replace(".modules_to_save.default", "")


def contents_of(model: nn.Module, baked: nn.Module) -> Contents:
    """Pack each Linear of `model` whose codes give the very weight that it has in `baked`."""
    contents, parameters = Contents(baked), dict(baked.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    layers = layers_of(model)
    adapters: list[Any] = [layer for layer in layers if is_adapter(layer.module)]
    contents.adapted = [plain_path(layer.paths[0]) for layer in adapters if not layer.module.disable_adapters]
    coded = set()
    for layer in (layer for layer in layers if isinstance(layer.module, QuantizedLayer)):
        path = plain_path(layer.paths[0])
        for name, codec in _codecs_of(layer.module).items():
            if (values := parameters.get(full := f"{path}.{name}")) is None:  # an adapter's own
                continue
            coded.add(id(values))
            try:
                if name != "weight" or not isinstance(layer.module, nn.Linear):
                    raise NoForm("only the weights of Linear layers are packed")
                if uses[id(values)] > 1:
                    raise NoForm("a tied weight is not packed")
                packed = _codes_behind(layer.module, values, path in contents.adapted)
                form = form_of(packed)
            except NoForm as reason:
                contents.baked[f"{codec}: {reason}"].append(full)
            else:
                inputs = coded_input(layer.module) if form.format == FP8 else None
                contents.packed[path] = PackedLayer(str(packed.codec), form, inputs)
    contents.in_float = [name for name, x in baked.named_parameters() if x.dim() > 1 and id(x) not in coded]
    return contents


def _site_of(layer: Any, name: str) -> Any:
    site = layer.quantizers._modules.get(name)
    return site if site is not None and site.forward_codec is not None and not site._is_off else None


def _codecs_of(layer: Any) -> dict[str, str]:
    """By each coded parameter, the last codec that it passes on its way to the product."""
    roles = layer.parameter_roles(layer)
    names = [name for name in layer.quantizers if name in roles or name in layer._parameters]
    found = {name: str(site.forward_codec) for name in names if (site := _site_of(layer, name)) is not None}
    if (matmuls := layer.layer_matmuls) is not None and matmuls.forward_weight_codec is not None:
        weights = (name for name, role in roles.items() if role == "weight")
        weights = (name for name in weights if as_the_matmul_reads(layer, getattr(layer, name)) is not None)
        found |= dict.fromkeys(weights, str(matmuls.forward_weight_codec))
    return found


def _codes_behind(layer: Any, values: Tensor, is_adapted: bool) -> Packed:
    for packed in _candidates(layer):
        if torch.equal(replace(packed, dtype=values.dtype).decode().cpu(), values):
            return packed
    if is_adapted:
        raise NoForm("with an adapter added, a weight is off the codec's grid; without one it could be packed")
    raise NoForm("no codes give exactly the values that the layer reads")


def _candidates(layer: Any) -> Iterator[Packed]:
    """The weight under the scales of its own site, and then under those of a recipe."""
    weight, packed = layer.weight, None
    if (site := _site_of(layer, "weight")) is not None:
        yield (packed := storage_at(layer, site, weight).encode("weight", weight))
    if layer.layer_matmuls is not None and (storage := as_the_matmul_reads(layer, weight)) is not None:
        x = weight if packed is None else packed.decode()
        yield storage.encode("weight", x.to(torch.promote_types(x.dtype, torch.float32)))
