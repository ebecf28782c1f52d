"""What is coded for each parameter: the optimizer's settings, with its group's own on top."""

import difflib
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from qgrad.codecs import Codec, codec
from qgrad.codecs.capacity import dtype_for_sums, warn_if_too_narrow
from qgrad.codecs.coding import Coding
from qgrad.codecs.names.building import optional_codec, warn_if_learnable
from qgrad.errors import SettingError, check_number, within
from qgrad.metrics.site import parameter_sites
from qgrad.optim.state.buffers import BufferMap

SETTINGS = ("weights", "grads", "accumulator", "buffers", "grad_scale")


class Kahan(NamedTuple):
    """In place of an accumulator, keep what rounding took from the weights. By default in their own codec."""

    codec: Codec | None = None


@dataclass(slots=True)  # not frozen, which is slow to build, and each step builds one for each parameter
class ParameterSettings:
    """One parameter, with its place in the optimizer and its checked settings."""

    index: int
    name: str
    parameter: Tensor
    weights: Coding | None
    grads: Codec | None
    accumulator: Coding | None
    is_kahan: bool
    buffers: BufferMap
    grad_scale: float

    def with_codecs(self, by_role: Mapping[str, Codec]) -> "ParameterSettings":
        """The same, with other codecs at some of its sites."""

        def changed(coding: Coding | None, role: str) -> Coding | None:
            return coding and Coding(by_role.get(role, coding.codec), coding.axis)

        named = {
            role.removeprefix("optimizer_"): code for role, code in by_role.items() if role.startswith("optimizer_")
        }
        return replace(
            self,
            weights=changed(self.weights, "weight"),
            grads=by_role.get("weight_grad", self.grads),
            accumulator=changed(self.accumulator, "accumulator"),
            buffers=replace(self.buffers, named=self.buffers.named | named),
        )

    def step_dtype(self) -> torch.dtype:
        """The dtype that the stock optimizer is to step in, so that only the codecs round what matters to them."""
        dtype, device = self.parameter.dtype, self.parameter.device
        if self.accumulator is not None:
            dtype = torch.promote_types(dtype, torch.float32)
            held = self.weights if self.is_kahan else self.accumulator
            return dtype if held is None else dtype_for_sums(held.codec, dtype, device)
        codecs = [self.weights.codec] if self.weights else []
        if dtype.itemsize == 2:
            codecs += self.state_codecs()
        for code in codecs:
            if code.may_draw_random_bits:
                dtype = dtype_for_sums(code, dtype, device)
        return dtype

    def warn_of_narrow_dtypes(self) -> None:
        """Of tensors that are kept in a dtype which cannot hold their format."""
        dtype = self.parameter.dtype
        warn_if_too_narrow(self.weights.codec if self.weights else None, dtype, "the parameters")
        warn_if_too_narrow(self.grads, dtype, "the gradients")
        for code in self.state_codecs():
            warn_if_too_narrow(code, self.step_dtype(), "the optimizer's tensors")

    def state_codecs(self) -> list[Codec]:
        """The codecs of the accumulator and the buffers."""
        found = [
            self.accumulator and self.accumulator.codec,
            *self.buffers.named.values(),
            *self.buffers.general.values(),
        ]
        return [code for code in found if isinstance(code, Codec)]


def resolve(name: str, value: Any) -> Any:
    """Check one setting, and turn names into codecs."""
    if name == "grad_scale":
        check_number(name, value, ends="()")
        return value
    with within(name):
        if name == "buffers":
            return BufferMap.of(value)
        if name == "weights" and isinstance(value, nn.Module):
            if not _site_codings(value):
                raise SettingError("The model quantizes no parameter. Quantize it first, or name a codec.")
            return value
        if name == "accumulator" and is_kahan(value):
            return Kahan(optional_codec(value.partition(":")[2] or None))
        warn_if_learnable(code := optional_codec(value), f"in an optimizer's {name}")
        return code


def is_kahan(value: Any) -> bool:
    """Whether an `accumulator` is "kahan" or "kahan:CODEC"."""
    return isinstance(value, str) and value.partition(":")[0].strip().lower() == "kahan"


class Planner:
    """Reads the parameter groups as they stand: like a learning rate, an override may change between steps."""

    by_site: Mapping[Tensor, Mapping[str, Codec]] = MappingProxyType({})
    """The codecs that single sites have been given, by parameter and role."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = {name: resolve(name, value) for name, value in settings.items()}
        model = self.settings["weights"]
        self.names: dict[Any, str] = {p: n for n, p in model.named_parameters()} if isinstance(model, nn.Module) else {}
        self._overrides: dict[tuple[int, str], tuple[Any, Any]] = {}

    def override_keys(self, optimizer: Optimizer) -> list[str]:
        """The keys by which a group overrides a setting, less any that the optimizer itself uses."""
        return [key for key in SETTINGS if key not in optimizer.defaults]

    def warn_of_misspelt_keys(self, optimizer: Optimizer, first_group: int) -> None:
        """torch lets a group have any key, so one that was meant as an override would pass unnoticed."""
        keys = {key for group in optimizer.param_groups[first_group:] for key in group if isinstance(key, str)}
        for key in sorted(keys - {"params", *SETTINGS, *optimizer.defaults}):
            if near := difflib.get_close_matches(key, SETTINGS, 1, 0.8):
                warnings.warn(f"A parameter group's '{key}' overrides nothing. Did you mean '{near[0]}'?", stacklevel=1)
        if "packed" in keys - optimizer.defaults.keys():
            warnings.warn(
                "A parameter group's 'packed' overrides nothing: it is for the whole optimizer.", stacklevel=1
            )

    def settings_of(self, optimizer: Optimizer, first_group: int = 0) -> Iterator[ParameterSettings]:
        """The parameters of the groups from `first_group` on."""
        index = sum(len(group["params"]) for group in optimizer.param_groups[:first_group])
        keys = self.override_keys(optimizer)
        by_model: dict[nn.Module, dict[Tensor, Coding]] = {}  # read afresh, since its policy may have changed
        for number, group in enumerate(optimizer.param_groups[first_group:], first_group):
            settings = self.settings | {key: self._override(number, key, group[key]) for key in keys if key in group}
            weights, accumulator, names = settings["weights"], settings["accumulator"], group.get("param_names")
            if isinstance(weights, nn.Module) and weights not in by_model:
                by_model[weights] = _site_codings(weights)
            for at, parameter in enumerate(group["params"]):
                name = names[at] if names else self.names.get(parameter) or f"parameter {index}"
                coding = by_model[weights].get(parameter) if isinstance(weights, nn.Module) else _coding(weights)
                kahan = isinstance(accumulator, Kahan)
                held = _compensation(accumulator, coding, parameter) if kahan else _coding(accumulator)
                rest = kahan and held is not None, settings["buffers"], settings["grad_scale"]
                member = ParameterSettings(index, name, parameter, coding, settings["grads"], held, *rest)
                yield member.with_codecs(self.by_site[parameter]) if parameter in self.by_site else member
                index += 1

    def choices(self, optimizer: Optimizer) -> list[Any]:
        """A value that stays equal for as long as `settings_of` the same parameters does."""
        keys = self.override_keys(optimizer)
        found: list[Any] = [{id(x): roles for x, roles in self.by_site.items()}]
        models = {}
        for number, group in enumerate(optimizer.param_groups):
            found.append(self.settings | {key: self._override(number, key, group[key]) for key in keys if key in group})
            if isinstance(weights := found[-1]["weights"], nn.Module) and weights not in models:
                models[weights] = {id(x): coding for x, coding in _site_codings(weights).items()}
        return [*found, *models.values()]

    def _override(self, number: int, key: str, value: Any) -> Any:
        given = dict(value) if isinstance(value, dict) else value
        cached = self._overrides.get((number, key))
        if cached is None or cached[0] != given:
            cached = self._overrides[number, key] = given, resolve(key, given)
        return cached[1]


def _coding(chosen: Codec | None) -> Coding | None:
    return None if chosen is None else Coding(chosen)


_OWN_FORMATS = {torch.float16: codec("fp16"), torch.bfloat16: codec("bf16")}


def _compensation(kahan: Kahan, weights: Coding | None, parameter: Tensor) -> Coding | None:
    if weights is None and parameter.dtype not in _OWN_FORMATS:
        return None  # nothing rounds it
    if kahan.codec is not None or weights is None:
        return Coding(kahan.codec or _OWN_FORMATS[parameter.dtype])
    if weights.codec.fixed_point_step is not None:
        raise SettingError(
            f"accumulator: What {weights.codec} rounds away is under its own step, so the compensation needs a "
            "codec of its own, as in 'kahan:bf16'."
        )
    return weights


def _site_codings(model: nn.Module) -> dict[Tensor, Coding]:
    codings: dict[Tensor, Coding] = {}
    paths: dict[Tensor, str] = {}
    readers: Counter[Any] = Counter(
        parameter for module in model.modules() for parameter in module._parameters.values()
    )
    for parameter, site, axis in parameter_sites(model):
        assert site.forward is not None
        first = codings.setdefault(parameter, Coding(site.forward, axis))
        if first.codec != site.forward:
            raise SettingError(
                f"'{paths[parameter]}' and '{site.path}' share a parameter but read it as {first.codec} and "
                f"{site.forward}, and it can be stored on one grid only. Name a codec instead."
            )
        paths.setdefault(parameter, site.path)
        readers[parameter] -= 1
    # A tied parameter that some layer reads in float keeps its master, or one use's rule would leak to the other.
    return {parameter: coding for parameter, coding in codings.items() if not readers[parameter]}
