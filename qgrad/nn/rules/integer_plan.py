"""Moves a plan's activation sites to where an integer chip rounds, and ties each bias to its layer's sums."""

from dataclasses import replace
from typing import Any

from torch import nn

from qgrad.common.torch_private import AnyConvolution
from qgrad.errors import SettingError, within
from qgrad.nn.calls.layer_calls import CALLS, LayerCalls, call_name
from qgrad.nn.layers.stock import quantized_class
from qgrad.nn.quantizers.families import PerCall
from qgrad.nn.quantizers.observers import MovingAverage
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.rules.dataflow import Kind, Step, trace
from qgrad.nn.rules.policy import Policy
from qgrad.nn.rules.selection import Layer
from qgrad.nn.rules.shared_grids import ProductScale, RoomForBias, SameGrid, has_one_step

_FUSED = (Kind.RELU, Kind.CLAMP)


def place_for_integers(layers: list[Layer], assigned: dict[Layer, str | None], policy: Policy, plan: Any) -> None:
    """Rework `plan`, which has given each layer what its rule says."""
    with within("integer_inference"):
        _Placer(layers, assigned, policy, plan).place_all()
    for layer in [layer for layer, own in plan.items() if not own]:
        del plan[layer]


class _Placer:
    """Walks the model's steps.

    Attributes:
        grids: For each step so far, the site on whose grid its result is, if any.
        passed_on: For an activation that is fused with the step before it, the quantizer which that one would have had.
    """

    def __init__(self, layers: list[Layer], assigned: dict[Layer, str | None], policy: Policy, plan: Any) -> None:
        if own := [layer.paths[0] for layer in plan if isinstance(plan[layer], nn.Module)]:
            raise SettingError(f"'{own[0]}' converts itself, so its sites cannot be moved. Leave it out with a rule.")
        self.layers, self.assigned = {layer.paths[0]: layer for layer in layers}, assigned
        self.policy, self.plan = policy, plan
        self.usual = policy.default.quantizers() if policy.default else {}
        marked = [layer.paths[0] for layer in assigned if "output" in self._roles(layer)]
        self.flow = trace(layers[0].module, marked)
        self.grids: dict[Step, Quantizer | None] = {}
        self.passed_on: dict[Step, Quantizer | None] = {}
        self.inputs: dict[Layer, Quantizer | None] = {}

    def _roles(self, layer: Layer) -> dict[str, Quantizer]:
        """Those of the layer's rule. The default's input is the model's alone."""
        if (name := self.assigned.get(layer)) is None:
            return {role: each for role, each in self.usual.items() if role != "input"}
        rule = self.policy.rules[name]
        roles = rule.quantizers(self.policy.default)
        return {role: each for role, each in roles.items() if role != "input" or role in rule.quantizers()}

    def place_all(self) -> None:
        for layer, own in self.plan.items():
            if "input" in self._roles(layer) and not _is_product(layer):
                raise SettingError(
                    f"'{layer.paths[0]}' is neither linear nor convolutional, so it takes its input as it comes. Give "
                    "the layer before it an output."
                )
            for role in ("input", *quantized_class(type(layer.module)).outputs):
                own.pop(role, None)
        for step in self.flow.steps:
            self.grids[step] = self._place(step)
        for layer, own in list(self.plan.items()):
            if _is_product(layer) and not self.flow.calls[layer.paths[0]]:  # as a head that only training uses
                self.inputs[layer] = self._own_input(layer, None)
                if (template := self._roles(layer).get("output")) is not None:
                    own["output"] = self._activation(template, layer.paths[0], "output", False)
            self._tie_parameters(layer, own)

    def _place(self, step: Step) -> Quantizer | None:
        if step.kind is Kind.INPUT:
            return self._model_input(step)
        layer, before = self.layers[step.path], self.grids[step.sources[0]]
        if step.kind is Kind.PRODUCT:
            self._read_by(layer, step)
        is_named, template = self._asked_for(step)
        if not is_named and step in self.passed_on:
            template = self.passed_on[step]
        elif not is_named and step.kind in (Kind.IDENTITY, Kind.SELECTION):
            return before
        elif not is_named and before is not None and step.kind in (Kind.RELU, Kind.AVERAGE):
            return before if step.kind is Kind.RELU else self._on_the_same_grid(step, before)
        if step.kind in (Kind.PRODUCT, Kind.OTHER) and (activation := self._activation_after(step)) is not None:
            self.passed_on[activation] = template
            return None
        if template is None or step.operation == "":
            return None
        return self._put(step, self._activation(template, step.path, self._role(step), step.is_never_negative))

    def _asked_for(self, step: Step) -> tuple[bool, Quantizer | None]:
        """Whether a rule speaks of this very step, and the quantizer of its result."""
        layer = self.layers[step.path]
        if step.operation is None:
            return self.assigned.get(layer) is not None, self._roles(layer).get("output")
        calls = self.plan.get(layer, {}).get(CALLS)
        own = None if calls is None else calls.templates.get(f"{step.operation}.output")
        return (False, self.usual.get("output")) if own is None or own._is_off else (True, own)

    def _activation_after(self, step: Step) -> Step | None:
        """The ReLU or the like that alone reads the step's result."""
        while len(step.readers) == 1 and not step.is_a_result:
            (step,) = step.readers
            if step.kind in _FUSED:
                return step
            if step.kind is not Kind.IDENTITY or self._asked_for(step)[0]:
                break
        return None

    def _model_input(self, step: Step) -> Quantizer | None:
        root, template = self.layers[""], self.usual.get("input") or self.usual.get("output")
        readers = [self.layers[each.path].module for each in step.readers]
        if step.number or template is None or any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in readers):
            return None
        site = self.plan.setdefault(root, {})["input"] = self._activation(template, "", "input", False)
        return site

    def _read_by(self, layer: Layer, step: Step) -> None:
        """Find the one grid that a product's input is on in all of its calls."""
        if layer not in self.inputs:
            grid = self.grids[step.sources[0]]
            needs_its_own = grid is None or self.flow.calls[step.path] > 1 or "input" in self._roles(layer)
            self.inputs[layer] = self._own_input(layer, step) if needs_its_own else grid

    def _own_input(self, layer: Layer, step: Step | None) -> Quantizer | None:
        roles, path = self._roles(layer), layer.paths[0]
        template = roles.get("input") or ("weight" in roles and (roles.get("output") or self.usual.get("output")))
        if not template:
            return None
        is_never_negative = step is not None and self.flow.calls[path] == 1 and step.sources[0].is_never_negative
        site = self.plan.setdefault(layer, {})["input"] = self._activation(template, path, "input", is_never_negative)
        return site

    def _role(self, step: Step) -> str:
        call = f"call{step.call}." * (self.flow.calls[step.path] > 1 or self._counts_calls(step))
        return f"{call}output" if step.operation is None else f"{call}{call_name(step.operation, step.number)}.output"

    def _counts_calls(self, step: Step) -> bool:
        calls = self.plan.get(self.layers[step.path], {}).get(CALLS)
        return step.operation is not None and calls is not None and calls.counts_calls

    def _put(self, step: Step, site: Quantizer) -> Quantizer:
        """Give the step's layer, or the module that makes the call, this site."""
        own, is_repeated = self.plan.setdefault(self.layers[step.path], {}), self.flow.calls[step.path] > 1
        nothing_more = Quantizer(site.forward_codec, site.backward_codec)
        nothing_more._is_off = True
        if step.operation is not None:
            calls = own.setdefault(CALLS, LayerCalls(step.path, {}, {}, False))
            calls.rules.setdefault(step.operation, "default")
            calls.templates.setdefault(f"{step.operation}.output", nothing_more)
            calls.counts_calls |= is_repeated
            calls.place(site)
        elif is_repeated:
            own.setdefault("output", PerCall(step.path, "output", nothing_more)).place(site)
        else:
            own["output"] = site
        return site

    def _on_the_same_grid(self, step: Step, origin: Quantizer) -> Quantizer:
        site = origin.copy_for(step.path, self._role(step))
        site.observer = None if origin.observer is None else SameGrid(origin)
        return self._put(step, site)

    def _activation(self, template: Quantizer, path: str, role: str, is_never_negative: bool) -> Quantizer:
        site = template.copy_for(path, role)
        if self.policy.power_of_two:
            _to_power_of_two(site, is_never_negative)
        if site.observer is not None and not site.observer.can_be_fixed:
            raise SettingError("A delayed scale is never fixed. Use another observer, such as moving_average.")
        if site.observer is None and site.can_be_calibrated:  # a chip cannot wait for a tensor's own range
            site.observer = observer = MovingAverage()
            observer.is_provisional = True
        return site

    def _tie_parameters(self, layer: Layer, own: dict[str, Any]) -> None:
        sites = {name: site for name, site in own.items() if isinstance(site, Quantizer) and site.parameter_name}
        for name, site in sites.items():
            codec: Any = site.forward_codec
            is_a_width = codec is not None and codec.has_element_format and codec.can_count_in_sums
            if not (site.role == "bias" and is_a_width and site.observer is None):
                if self.policy.power_of_two:
                    _to_power_of_two(site, is_never_negative=False)
            elif _is_product(layer):
                with within(f"The bias of '{layer.paths[0]}'"):
                    self._tie_bias(layer, own)
            elif (weight := sites.get(name.replace("bias", "weight"))) is not None:  # it is in no sum, as a norm's
                own[name] = weight.copy_for(site.path, site.role, name)
            else:
                del own[name]

    def _tie_bias(self, layer: Layer, own: dict[str, Any]) -> None:
        grid, weight, bias = self.inputs.get(layer), own.get("weight"), own["bias"]
        if grid is None or grid.forward_codec is None or weight is None or weight.forward_codec is None:
            del own["bias"]  # the sums are in float
            return
        inputs, weights, wanted = grid.forward_codec, weight.forward_codec, bias.forward_codec
        module: Any = layer.module
        is_by_output = weights.grouping == "channel" and weight.axis is None
        is_by_output &= not (isinstance(module, AnyConvolution) and module.transposed and module.groups > 1)
        is_integer = weights.has_integer_codes or (weights.has_element_format and weights.codes_signs)
        if not (has_one_step(inputs) and is_integer and (weights.grouping is None or is_by_output)):
            raise SettingError(
                f"{wanted} counts in the input's step times the weight's, but {inputs} times {weights} has no one step "
                "for each output. Use fixed point or integers, scaled per tensor, or the weights per channel; or give "
                "the bias a format of its own, as in policy.default.bias=fp32."
            )
        product_bits = round((inputs.bits_per_code or 0) + weights.bits_per_code)
        if not wanted.signed or wanted.bits < product_bits:
            raise SettingError(
                f"{wanted} cannot hold even one product of {inputs} and {weights}. It needs a sign and at least "
                f"{product_bits} bits. Beyond int32, give it a fixed-point format such as q16.32."
            )
        own_scale = {"scale": 1 if weights.grouping else "tensor", "scale_rule": "float32", "scale_from": "max"}
        bias._set_codecs(replace(wanted, **own_scale), bias.backward_codec)
        bias.observer = ProductScale(grid, module)
        if weight.observer is None and RoomForBias.can_serve(weights):
            weight.observer = RoomForBias(grid, module)


def _is_product(layer: Layer) -> bool:
    return isinstance(layer.module, nn.Linear | AnyConvolution)


def _to_power_of_two(site: Quantizer, is_never_negative: bool) -> None:
    """Round the site's scale up to a power of two. An affine code loses its zero point, and gains a sign if need be."""
    codec: Any = site.forward_codec
    if codec is None or codec.fixed_point_step is not None:
        return
    if not codec.has_element_format or (shifting := codec.under_power_of_two(is_never_negative)) is None:
        raise SettingError(f"power_of_two is for the scales of integers, and '{site.path}' is in {codec}.")
    observer = site.observer
    site._set_codecs(shifting, site.backward_codec)
    if observer is not None:
        site.set_observer(observer)
