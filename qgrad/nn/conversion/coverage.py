"""What a model quantizes, and what it does not."""

from dataclasses import dataclass, field, replace

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from qgrad.common.tables import format_folded
from qgrad.errors import listed
from qgrad.metrics.site import Site
from qgrad.nn.conversion.first_pass import FloatOperation
from qgrad.nn.conversion.products import Product, products_of
from qgrad.nn.conversion.record import catch_up, conversions_in
from qgrad.nn.layers.base import QuantizedLayer
from qgrad.nn.layers.walking import layers_of
from qgrad.nn.products.stacks import EXPERTS, ExpertSites
from qgrad.nn.quantizers.families import families_of
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of


def sites(model: nn.Module) -> list[Site]:
    """The tensors that `model` quantizes, in the order of its layers. Those of calls appear in the first pass."""
    return [quantizer.site for quantizer in quantizers_of(catch_up(model))]


@dataclass(frozen=True)
class Coverage:
    """What a model quantizes and what it leaves in float. It prints as tables.

    An attribute that is None is known only after an eager pass. In a table of more than 24 rows, repeated blocks share
    a row, such as `blocks.{0-3}.fc1`.

    Attributes:
        sites: Each `Site`, with its codecs. Those of calls appear in the first pass.
        products: The matmuls of recipes and accumulators, and after a pass those that ran with exact sums. Each has a
            `path`, a `name` such as `weight_grad`, a `carrier`, and `sums`: the accumulator's format or card, `exact`,
            or None for the device's own.
        float_parameters: By name, the sizes of the parameters that some layer reads in float. A parent's use of a
            child's weight shows after a pass.
        float_operations: What the first pass left in float, each with a `path` and `what`. That is `input` if a linear
            or convolutional layer multiplies a float input; another product with a float operand; a sum or difference
            whose result is not quantized; or `attention` that no rule reaches. A tensor stays quantized through a
            reshape, a ReLU or max pooling, and a sum counts as quantized if the ReLU after it is. Other arithmetic,
            such as a GELU or a norm's insides, is not listed.
        float_statistics: By name, the sizes of the running statistics, which always stay in float.
        unfired: The sites that no tensor has passed in any eager forward pass.
        idle_rules: The rules with `ops` or `attention` that met no such call, each with the operation.
        awaits_a_pass: Whether a first pass may add sites.
        inexact_sums: By layer, the bits that its fixed-point sums may need, where their dtype has fewer.
    """

    sites: list[Site]
    float_parameters: dict[str, int]
    unfired: list[Site] | None
    float_operations: list[FloatOperation] | None = None
    float_statistics: dict[str, int] = field(default_factory=dict)
    idle_rules: list[tuple[str, str]] | None = None
    awaits_a_pass: bool = False
    inexact_sums: dict[str, int] | None = None
    products: list[Product] = field(default_factory=list)

    def __str__(self) -> str:
        rows = [(site.path or "(model)", _role(site), site.forward, site.backward) for site in self.sites]
        if not (rows or self.products or self.awaits_a_pass or self.idle_rules):
            return "The model stays in float."
        parts = [format_folded(("layer", "role", "forward", "backward"), rows)] if rows else []
        if self.products:
            parts.append(self.describe_products())
        if self.float_parameters:
            parts.append(format_folded(("read in float", "values"), self.float_parameters.items()))
        if self.float_operations is not None and (left := self._left_in_float()):
            parts.append(format_folded(("in float", "what"), left))
        if self.unfired:
            parts.append(self.describe_unfired())
        if self.idle_rules:
            parts.append(format_folded(("rule that never fired", "ops"), self.idle_rules))
        if self.awaits_a_pass:
            parts.append("The sites of ops, attention and per_call appear in the first pass.")
        if self.inexact_sums:
            parts.append(self.describe_inexact_sums())
        return "\n\n".join(parts)

    def describe_products(self) -> str:
        """The table of the matmuls' carriers."""
        width = 4 if any(product.sums for product in self.products) else 3
        rows = [(product.path or "(model)", *product[1:width]) for product in self.products]
        return format_folded(("layer", "product", "carrier", "sums")[:width], rows)

    def describe_inexact_sums(self) -> str:
        """A message that names the layers which may differ from integer arithmetic."""
        sums = self.inexact_sums or {}
        names = listed([path or "(model)" for path in sums])
        return (
            f"The fixed-point sums of {names} may need {max(sums.values())} bits, more than their dtype holds, so a "
            "last bit can differ from a chip's."
        )

    def _left_in_float(self) -> list[tuple[str, str]]:
        by_layer: dict[str, dict[str, None]] = {}
        statistics = [(name.rpartition(".")[0], "running statistics") for name in self.float_statistics]
        for path, what in [*(self.float_operations or ()), *statistics]:
            by_layer.setdefault(path or "(model)", {})[what] = None
        return [(path, ", ".join(things)) for path, things in by_layer.items()]

    def describe_unfired(self) -> str:
        """The table of sites that never fired."""
        return format_folded(("never fired", "role"), [(site.path, _role(site)) for site in self.unfired or ()])


def _role(site: Site) -> str:
    details = []
    if site.parameter and site.parameter != site.role:
        details.append(site.parameter)
    if site.options:
        details.append(site.options)
    return f"{site.role} ({', '.join(details)})" if details else site.role


def coverage(model: nn.Module) -> Coverage:
    """The sites of `model` and what it leaves in float, as a `Coverage`.

    Call it after one eager pass, since qgrad watches the first pass to find out what the model's own code does. A
    recipe's sites cannot fire if a parent reads the layer's weights without calling it.
    """
    left: dict[str, int] = {}
    for layer in layers_of(catch_up(model)):
        left |= {layer.name_of(name): size for name, size in _float_parameters(layer.module).items()}
    quantizers = quantizers_of(model)
    first = next((conversion.first_pass for conversion in conversions_in(model).values()), None)
    has_run = any(q.fired for q in quantizers) or (first is not None and first.operations is not None)
    unfired = [q.site for q in quantizers if not q.fired] if has_run else None
    statistics = {
        name: x.numel() for name, x in model.named_buffers() if name.endswith(("running_mean", "running_var"))
    }
    ahead = Coverage(sites(model), left, unfired, float_statistics=statistics, products=products_of(model))
    if first is None or first.operations is None:
        return replace(ahead, awaits_a_pass=bool(families_of(model)))
    return replace(
        ahead,
        float_parameters=left | first.parameters,
        float_operations=first.operations,
        idle_rules=first.idle_rules(model),
        inexact_sums=dict(first.inexact_sums),
    )


def _float_parameters(module: nn.Module) -> dict[str, int]:
    """By name, the sizes of the module's own parameters that no forward codec reads."""
    own = module.quantizers.values() if isinstance(module, QuantizedLayer) else module.children()
    quantized = {
        site.address.parameter or site.address.tensor
        for site in own
        if isinstance(site, Quantizer) and site.is_parameter and site.forward_codec
    }
    if isinstance(module, QuantizedLayer):
        quantized.update(module.operand_weights())
        if isinstance(experts := module.quantizers._modules.get(EXPERTS), ExpertSites):
            quantized.update(name for name in experts.stacks if experts.weight_codec(name) is not None)
    tensors = dict(module.named_parameters(recurse=False))
    if is_parametrized(module):
        tensors |= {
            name: next(steps.parameters()) for name, steps in module.get_submodule("parametrizations").named_children()
        }
    computed = quantized - tensors.keys()  # as weight is from weight_g and weight_v
    in_float = [name for name in tensors if name not in quantized and name.rpartition("_")[0] not in computed]
    return {name: tensors[name].numel() for name in in_float}
