"""Moves a plan's activation sites to where an integer chip rounds, and ties each bias to its layer's sums."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from qgrad.codecs.formats.kernel import has_element_format
from qgrad.common.torch_private import AnyConvolution
from qgrad.errors import SettingError, within
from qgrad.metrics.site import Address
from qgrad.nn.calls.layer_calls import CALLS, LayerCalls
from qgrad.nn.calls.numbering import CallNumbers
from qgrad.nn.graph.nodes import INPUT, Graph, Node
from qgrad.nn.graph.tracing import Untraceable, traces
from qgrad.nn.layers.stock import quantized_class
from qgrad.nn.layers.walking import Layer
from qgrad.nn.operations import Kind
from qgrad.nn.quantizers.families import PerCall
from qgrad.nn.quantizers.observers import MovingAverage
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.rules.plan_record import Plan
from qgrad.nn.rules.policy import Policy
from qgrad.nn.rules.shared_grids import ProductScale, RoomForBias, SameGrid, has_one_step
from qgrad.nn.rules.training_plan import prepare_training

# A layer after one of these has an input site of its own, whose range stored models hold.
_BEFORE_A_SITE = {
    *("T", "mT", "data", "swapaxes", "expand_as", "unfold", "repeat_interleave", "alpha_dropout", "copy_"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}


def place_for_integers(
    layers: list[Layer], assigned: dict[Layer, str | None], policy: Policy, plan: Plan
) -> dict[Address, Address]:
    """Move the sites in `plan`, which has given each layer what its rule says, to where an integer chip rounds.

    Returns, for the site of each result, the output whose rule gives it its formats.
    """
    with within("integer_inference"):
        if plan.replacements:
            path = next(iter(plan.replacements)).paths[0]
            raise SettingError(f"'{path}' converts itself, so its sites cannot be moved. Leave it out with a rule.")
        placer = _Placer(layers, assigned, policy, plan.quantizers)
        placer.place_all()
    if policy.integer_training:
        with within("integer_training"):
            plan.result_sites = prepare_training(placer.graph, placer.grids, placer.sites_of, placer.put)
    plan.quantizers = {layer: own for layer, own in plan.quantizers.items() if own}
    for layer in plan.quantizers:
        if (numbers := placer.numbers.get(layer.paths[0])) is not None:
            numbers.is_traced = True
            plan.call_numbers[layer] = numbers
    return placer.origins


def _traced(model: nn.Module, whole_results: list[str], numbers: dict[str, CallNumbers]) -> Graph:
    """The graph in eval mode. `numbers` gains the calls of both modes, so that training finds the same sites."""
    try:
        graph = traces(model, numbers, whole_results, training=False)[0]
    except Untraceable as error:
        raise SettingError(
            f"It follows the data through the model with torch.fx, which failed: {error}. A forward may not branch on "
            "its tensors. Otherwise place the sites yourself, with input, output and ops."
        ) from None
    with suppress(Untraceable):  # a model for inference alone need not be traceable in training
        traces(model, numbers, whole_results, training=True)
        for each in numbers.values():
            each.pair_modes()
    return graph


def _takes_a_site(node: Node) -> bool:
    return node.is_layer or node.operation.takes_rules


def _kind_of(node: Node) -> Kind:
    is_opaque = node.function in _BEFORE_A_SITE or (node.kind is Kind.CLAMP and not _takes_a_site(node))
    return Kind.OTHER if is_opaque else node.kind


def _input_of(node: Node) -> Node:
    """The node whose values `node` hands on or, failing that, its first source that follows the model's input."""
    return (node.handed_on or [source for source in node.sources if source.follows_input])[0]


class _Placer:
    """Walks the model's graph, and places the sites of activations in the planned quantizers.

    Attributes:
        grids: For each node so far, the site on whose grid it is, if any.
        passed_on: For an activation that is fused with the node before it, that node and its quantizer.
        origins: For the site of each result, the output whose rule has given it its formats.
        inputs, products: For each linear or convolutional layer, the site of its input, and its first call.
    """

    def __init__(
        self, layers: list[Layer], assigned: dict[Layer, str | None], policy: Policy, plan: dict[Layer, dict[str, Any]]
    ) -> None:
        self.layers, self.assigned = {layer.paths[0]: layer for layer in layers}, assigned
        self.policy, self.plan = policy, plan
        self.usual = policy.default.quantizers() if policy.default else {}
        marked = [layer.paths[0] for layer in assigned if "output" in self._roles(layer)]
        self.numbers: dict[str, CallNumbers] = {}
        self.graph = _traced(layers[0].module, marked, self.numbers)
        self.grids: dict[Node, Quantizer | None] = {}
        self.passed_on: dict[Node, tuple[Node, Quantizer | None]] = {}
        self.origins: dict[Address, Address] = {}
        self.inputs: dict[Layer, Quantizer | None] = {}
        self.products: dict[Layer, Node] = {}

    def _roles(self, layer: Layer) -> dict[str, Quantizer]:
        """The quantizers of the layer's rule, by role. The default's `input` is for the model's input alone."""
        if (name := self.assigned.get(layer)) is None:
            return {role: each for role, each in self.usual.items() if role != "input"}
        roles, own = self.policy.rule_named(name).quantizers(), self.policy.rules[name].quantizers()
        return {role: each for role, each in roles.items() if role != "input" or role in own}

    def place_all(self) -> None:
        for layer, own in self.plan.items():
            if "input" in self._roles(layer) and not _is_product(layer):
                raise SettingError(
                    f"'{layer.paths[0]}' is neither linear nor convolutional, so it takes its input as it comes. Give "
                    "the layer before it an output."
                )
            for role in ("input", *quantized_class(type(layer.module)).outputs):
                own.pop(role, None)
        for node in self.graph.nodes:
            if node.follows_input:
                self.grids[node] = self._place(node)
        for node, _ in self.passed_on.values():
            self._leave_to_the_activation(node)
        for layer, own in list(self.plan.items()):
            path = layer.paths[0]
            if _is_product(layer) and not self.graph.calls[path]:  # as a head that only training uses
                self.inputs[layer] = self._own_input(layer, None)
                if (template := self._roles(layer).get("output")) is not None:
                    own["output"] = self._activation(template, Address(path, "output"), False)
            self._tie_parameters(layer, own)

    def _place(self, node: Node) -> Quantizer | None:
        if node.operation is INPUT:
            return self._model_input(node)
        layer, kind, before = self.layers[node.path], _kind_of(node), self.grids.get(_input_of(node))
        if kind is Kind.PRODUCT and node.is_layer:
            self._read_by(layer, node)
        origin, (is_named, template) = node, self._asked_for(node)
        if not is_named and node in self.passed_on:
            origin, template = self.passed_on[node]
        elif not is_named and kind in (Kind.IDENTITY, Kind.SELECTION):
            return before
        elif not is_named and before is not None and kind in (Kind.RELU, Kind.AVERAGE):
            return before if kind is Kind.RELU else self._on_the_same_grid(node, before)
        can_fuse = kind not in (Kind.IDENTITY, Kind.SELECTION, Kind.RELU, Kind.CLAMP, Kind.AVERAGE)
        if can_fuse and (activation := self._activation_after(node)) is not None:
            self.passed_on[activation] = node, template
            return None
        if template is None or not _takes_a_site(node):
            return None
        self.origins[self._address(node)] = self._address(origin)
        return self.put(node, self._activation(template, self._address(node), node.is_never_negative))

    def _leave_to_the_activation(self, node: Node) -> None:
        """Keep a rule with `ops` from rounding a call's result before its activation too."""
        if node.is_layer or not (asked := self._asked_for(node))[0] or (template := asked[1]) is None:
            return
        if not template.has_state and not template.can_be_calibrated:  # stored models hold such a site's range
            template._is_off = True

    def _asked_for(self, node: Node) -> tuple[bool, Quantizer | None]:
        """Whether a rule speaks of this very node, and the quantizer of its result."""
        layer = self.layers[node.path]
        if node.is_layer:
            return self.assigned.get(layer) is not None, self._roles(layer).get("output")
        calls = self.plan.get(layer, {}).get(CALLS)
        own = None if calls is None else calls.templates.get(f"{node.operation.name}.output")
        return (False, self.usual.get("output")) if own is None or own._is_off else (True, own)

    def _activation_after(self, node: Node) -> Node | None:
        """The ReLU or the like that alone reads `node`."""
        reader = self.graph.only_reader(node)
        while reader is not None and _kind_of(reader) is Kind.IDENTITY and not self._asked_for(reader)[0]:
            reader = self.graph.only_reader(reader)
        return reader if reader is not None and _kind_of(reader) in (Kind.RELU, Kind.CLAMP) else None

    def _model_input(self, node: Node) -> Quantizer | None:
        root, template = self.layers[""], self.usual.get("input") or self.usual.get("output")
        is_indices = any(isinstance(each.module, nn.Embedding | nn.EmbeddingBag) for each in self.graph.readers[node])
        if node.number or template is None or is_indices:
            return None
        site = self.plan.setdefault(root, {})["input"] = self._activation(template, Address("", "input"), False)
        return site

    def _read_by(self, layer: Layer, node: Node) -> None:
        """Find the one grid that a product's input is on in all of its calls."""
        if layer not in self.inputs:
            self.products[layer] = node
            grid = self.grids[_input_of(node)]
            needs_its_own = grid is None or self.graph.calls[node.path] > 1 or "input" in self._roles(layer)
            self.inputs[layer] = self._own_input(layer, node) if needs_its_own else grid

    def _own_input(self, layer: Layer, node: Node | None) -> Quantizer | None:
        roles, path = self._roles(layer), layer.paths[0]
        template = roles.get("input")
        if template is None and "weight" in roles:
            template = roles.get("output") or self.usual.get("output")
        if template is None:
            return None
        is_never_negative = node is not None and self.graph.calls[path] == 1 and _input_of(node).is_never_negative
        site = self._activation(template, Address(path, "input"), is_never_negative)
        self.plan.setdefault(layer, {})["input"] = site
        return site

    def _address(self, node: Node) -> Address:
        calls = None if node.is_layer else self.plan.get(self.layers[node.path], {}).get(CALLS)
        counts_calls = self.graph.calls[node.path] > 1 or (calls is not None and calls.counts_calls)
        address = Address(node.path, "output", call=node.call if counts_calls else None)
        return address if node.is_layer else address._replace(operation=node.operation.name, number=node.number)

    def put(self, node: Node, site: Quantizer) -> Quantizer:
        """Give the node's layer, or the module that makes the call, this site."""
        own, is_repeated, role = self.sites_of(node), self.graph.calls[node.path] > 1, site.address.tensor
        nothing_more = Quantizer(site.forward_codec, site.backward_codec).copy_for(Address(node.path, role))
        nothing_more._is_off = True
        if not node.is_layer:
            calls = own.setdefault(CALLS, LayerCalls(node.path))
            calls.rules.setdefault(node.operation.name, "default")
            calls.templates.setdefault(f"{node.operation.name}.{role}", nothing_more)
            calls.counts_calls |= is_repeated
            calls.place(site)
        elif is_repeated:
            own.setdefault(role, PerCall(nothing_more)).place(site)
        else:
            own[role] = site
        return site

    def sites_of(self, node: Node) -> dict[str, Any]:
        """The planned quantizers of the node's layer, or of the module that makes the call."""
        return self.plan.setdefault(self.layers[node.path], {})

    def _on_the_same_grid(self, node: Node, origin: Quantizer) -> Quantizer:
        site = origin.copy_for(self._address(node))
        site.observer = None if origin.observer is None else SameGrid(origin)
        self.origins[site.address] = self.origins.get(origin.address, origin.address)
        return self.put(node, site)

    def _activation(self, template: Quantizer, address: Address, is_never_negative: bool) -> Quantizer:
        site = template.copy_for(address)
        if self.policy.power_of_two:
            _to_power_of_two(site, is_never_negative)
        if site.observer is not None and not site.observer.can_be_fixed:
            raise SettingError("A delayed scale is never fixed. Use another observer, such as moving_average.")
        if site.observer is None and site.can_be_calibrated:  # a chip cannot wait for a tensor's own range
            site.observer = observer = MovingAverage()
            observer.is_provisional = True
        return site

    def _tie_parameters(self, layer: Layer, own: dict[str, Any]) -> None:
        sites = {name: site for name, site in own.items() if isinstance(site, Quantizer) and site.address.parameter}
        for name, site in sites.items():
            codec = site.forward_codec
            is_a_width = has_element_format(codec) and codec.can_count_in_sums
            if not (site.address.tensor == "bias" and is_a_width and site.observer is None):
                if self.policy.power_of_two:
                    _to_power_of_two(site, is_never_negative=False)
            elif _is_product(layer):
                with within(f"The bias of '{layer.paths[0]}'"):
                    self._tie_bias(layer, own)
            elif (weight := sites.get(name.replace("bias", "weight"))) is not None:  # it is in no sum, as a norm's
                own[name] = weight.copy_for(site.address)
            else:
                del own[name]

    def _tie_bias(self, layer: Layer, own: dict[str, Any]) -> None:
        grid, weight, bias = self.inputs.get(layer), own.get("weight"), own["bias"]
        if grid is None or grid.forward_codec is None or weight is None or weight.forward_codec is None:
            del own["bias"]  # the sums are in float
            return
        inputs, weights, wanted = grid.forward_codec, weight.forward_codec, bias.forward_codec
        module = layer.module
        is_by_output = weights.facts.grouping == "channel" and weight.axis is None
        is_integer = weights.facts.has_integer_codes or (has_element_format(weights) and weights.is_binary)
        if not (has_one_step(inputs) and is_integer and (weights.facts.grouping is None or is_by_output)):
            raise SettingError(
                f"{wanted} counts in the input's step times the weight's, but {inputs} times {weights} has no one step "
                "for each output. Use fixed point or integers, scaled per tensor, or the weights per channel; or give "
                "the bias a format of its own, as in policy.default.bias=fp32."
            )
        product_bits = round((inputs.facts.bits_per_code or 0) + weights.facts.bits_per_code)
        if not wanted.signed or wanted.bits < product_bits:
            raise SettingError(
                f"{wanted} cannot hold even one product of {inputs} and {weights}. It needs a sign and at least "
                f"{product_bits} bits. Beyond int32, give it a fixed-point format such as q16.32."
            )
        own_scale = {"scale": 1 if weights.facts.grouping else "tensor", "scale_rule": "float32", "scale_from": "max"}
        bias._set_codecs(replace(wanted, **own_scale), bias.backward_codec)
        bias.observer = ProductScale(grid, module, *self._result_of(layer))
        if RoomForBias.serves(weights):
            weight.floor = RoomForBias(module)

    def _result_of(self, layer: Layer) -> tuple[Quantizer | None, bool]:
        """For a layer that is called once: the site that rounds its result, and whether a ReLU comes before that."""
        if self.graph.calls[layer.paths[0]] != 1 or (node := self.products.get(layer)) is None:
            return None, False
        if (activation := self._activation_after(node)) is not None and activation in self.passed_on:
            return self.grids[activation], activation.is_never_negative
        return self.grids[node], False


def _is_product(layer: Layer) -> bool:
    return isinstance(layer.module, nn.Linear | AnyConvolution)


def _to_power_of_two(site: Quantizer, is_never_negative: bool) -> None:
    """Round the site's scale up to a power of two. An affine format loses its zero point, and may gain a sign."""
    codec = site.forward_codec
    if codec is None or codec.facts.fixed_point_step is not None:
        return
    if not has_element_format(codec) or (shifting := codec.under_power_of_two(is_never_negative)) is None:
        raise SettingError(f"power_of_two is for the scales of integers, and '{site.path}' is in {codec}.")
    observer = site.observer
    site._set_codecs(shifting, site.backward_codec)
    if observer is not None:
        site.set_observer(observer)
