"""Which way each parameter takes under `fused=True`: one pass, the same arithmetic in stages, or the reference step."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.codecs.coding import Coding
from qgrad.errors import SettingError
from qgrad.kernels.layout import groups_of
from qgrad.kernels.steps import Recipe, Storage
from qgrad.optim.settings import ParameterSettings
from qgrad.optim.stepper import Stepper
from qgrad.optim.steps.formulas import Formula, Group, formula_of
from qgrad.optim.stream import buffer_purpose

MOST_VALUES = 2**32
"""Of a tensor in one pass: the kernels count random bits in 32 bits."""
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
recipe_of = functools.lru_cache(maxsize=256)(Recipe)


@dataclass(frozen=True)
class Fusion:
    """How the parameters with the same settings are stepped.

    Attributes:
        codecs: Those of the formula's buffers.
        recipe: None if the codecs do not fit the kernels' one pass.
        purposes: For each of its storages, what the random key is drawn for; None without stochastic rounding.
        codes_weights_after: The pass leaves the weights in float, since their blocks run along another axis.
    """

    formula: Formula
    codecs: tuple[Codec | None, ...]
    recipe: Recipe | None
    purposes: tuple[str | None, ...]
    codes_weights_after: bool


class Route(NamedTuple):
    """A parameter and its group, with its fusion or else the reason why it has none."""

    member: ParameterSettings
    group: Group
    way: Fusion | str


def storage_of(codec: Codec | None, dtype: torch.dtype, packs: bool = False) -> Storage | None:
    """How the kernels hold a tensor in `codec`, if they can code it a piece at a time."""
    if codec is None:
        return Storage(dtype)
    local = codec.local_format
    storage = local and Storage(torch.uint8 if packs else dtype, *local)
    return storage if storage and storage.fits_a_piece else None


def routes_of(stepper: Stepper, optimizer: Optimizer, members: list[ParameterSettings]) -> Iterator[Route]:
    """Those of all the optimizer's members. What cannot be fused is told, once for each reason."""
    ways: dict[tuple[Any, ...], Fusion | str] = {}
    left = iter(members)
    for group in optimizer.param_groups:
        formula = formula_of(stepper.stock_class, group, stepper.reads_coded)
        unusual = next((name for name in ("differentiable", "capturable") if group.get(name)), None)
        for _, member in zip(group["params"], left, strict=False):
            parameter, weights, held = member.parameter, member.weights, member.accumulator
            gradient = parameter if parameter.grad is None else parameter.grad
            is_flat = weights is None or weights.axis is None or _has_flat_blocks(weights, parameter)
            codecs = id(weights and weights.codec), id(member.grads), id(held and held.codec), id(member.buffers)
            key = formula, unusual, codecs, member.is_kahan, is_flat, parameter.dtype, gradient.dtype, gradient.layout
            if (way := ways.get(key)) is None:
                way = ways[key] = _way(stepper, member, gradient, formula, unusual, is_flat)
                if isinstance(way, str) and stepper.fuses:
                    _tell(stepper, member, way)
            yield Route(member, group, way)


def _has_flat_blocks(coding: Coding, x: Tensor) -> bool:
    """Whether the blocks along its axis are those of the flattened tensor."""
    _, block = coding.codec.local_format or (None, 0)
    groups = groups_of(x.shape, block or None, coding.axis)
    return groups is None or (groups.inner == 1 and (groups.outer == 1 or groups.length % block == 0))


def _way(
    stepper: Stepper,
    member: ParameterSettings,
    gradient: Tensor,
    formula: Formula | None,
    unusual: str | None,
    is_flat: bool,
) -> Fusion | str:
    if formula is None:
        return f"there is one for SGD, Adam and AdamW, not for {stepper.stock_class.__name__}"
    if unusual is not None:
        return f"it is not {unusual}"
    if gradient.layout is not torch.strided:
        return "it takes no sparse gradients"
    if unfit := {member.parameter.dtype, gradient.dtype, member.step_dtype()}.difference(_DTYPES):
        return f"it computes in float32, and this needs {str(unfit.pop()).removeprefix('torch.')}"
    if member.buffers.named.get("step") is not None:
        return "it does not code the count of steps"
    buffers = tuple(member.buffers.codec_for(name, True) for name in formula.buffers)
    used = member.weights and member.weights.codec, member.grads, member.accumulator and member.accumulator.codec
    for codec in (*used, *buffers):
        if isinstance(codec, Codec) and codec.local_format is None and not stepper.reads_coded:
            return f"it takes element formats with a scale for each block or with none, which {codec} is not"
    return _fusion(member, gradient, formula, buffers, is_flat, stepper.packs)


def _fusion(
    member: ParameterSettings,
    gradient: Tensor,
    formula: Formula,
    buffers: tuple[Codec | None, ...],
    is_flat: bool,
    packs: bool,
) -> Fusion:
    dtype, weights, held = member.parameter.dtype, member.weights, member.accumulator
    is_late = not is_flat and dtype is torch.float32 and not member.is_kahan
    parts = [
        ("weight", None if weights is None or is_late else weights.codec, dtype, False),
        ("weight_grad/0", member.grads, gradient.dtype, False),
        *([] if held is None else [("accumulator", held.codec, torch.float32, packs)]),
        *(
            (buffer_purpose(name), codec, buffer_dtype(member, codec), packs)
            for name, codec in zip(formula.buffers, buffers, strict=True)
        ),
    ]
    storages = tuple(filter(None, (storage_of(*part[1:]) for part in parts)))
    fits = len(storages) == len(parts) and (is_flat or is_late)
    # Those two need a look at the whole tensor, or at its shape.
    fits &= all(codec is None or codec.keeps_sign for codec in buffers) and (held is None or held.axis is None)
    master = None if held is None else "kahan" if member.is_kahan else "accumulator"
    purposes = tuple(purpose if codec and codec.may_draw_random_bits else None for purpose, codec, _, _ in parts)
    return Fusion(
        formula, buffers, recipe_of(formula.arithmetic, storages, master) if fits else None, purposes, is_late
    )


def buffer_dtype(member: ParameterSettings, codec: Codec | None) -> torch.dtype:
    """As under torch, a buffer has the dtype of what is stepped on. But one with a codec is rounded by that alone."""
    return member.parameter.dtype if codec is None and member.accumulator is None else torch.float32


def _tell(stepper: Stepper, member: ParameterSettings, reason: str) -> None:
    if stepper.reads_coded:
        raise SettingError(f"use_coded_buffers needs the fused step, which {member.name} cannot take: {reason}.")
    if reason not in stepper.told:
        stepper.told.add(reason)
        warnings.warn(
            f"fused: {member.name} and its like take the slower reference step in place of the fused one, since "
            f"{reason}.",
            stacklevel=1,
        )
