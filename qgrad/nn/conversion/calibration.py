"""Fixing ranges from data."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from qgrad.codecs.formats.element import ElementCodec
from qgrad.common.copies import Model
from qgrad.errors import SettingError
from qgrad.nn.conversion.empty_ranges import fill_empty_ranges, refusing_zeros
from qgrad.nn.conversion.padded_passes import padding_of
from qgrad.nn.conversion.record import catch_up
from qgrad.nn.layers.cached_weights import cached_weights
from qgrad.nn.modes import device_of, in_eval_mode, without_side_effects
from qgrad.nn.products.matmuls import LayerMatmuls
from qgrad.nn.quantizers.families import families_of
from qgrad.nn.quantizers.observers import Observer
from qgrad.nn.quantizers.quantizer import Quantizer, quantizers_of
from qgrad.nn.quantizers.ranges import ObserverLike, as_range_source


@torch.inference_mode(False)  # or no learned scale could be trained afterwards
def calibrate(
    model: Model,
    batches: Iterable[Any],
    observer: ObserverLike = "minmax",
    *,
    forward: Callable[[Any], object] | None = None,
) -> Model:
    """Observe the ranges of activations over `batches`, in eval mode and with those in float, then freeze them.

    This covers activations with a scale per tensor or channel, the tensor's level of NVFP4, any site with an observer
    other than `delayed`, and a causal model's recipes. The ranges become part of the `state_dict`, which loads into a
    model under the same policy, calibrated or not. After an error the old ranges stay.

    A site that sees only zeros, as after a dead ReLU, takes the range of the next site that has one, so that it can
    pass values later. So does one whose values only enter sums or concatenations, and are under 2^-21 of their range.
    Batches that hold nothing but zeros are refused.

    Args:
        batches: Tensors, tuples that begin with the input (as a DataLoader's do), or mappings of keyword arguments.
            What a mapping's masks mark as padding does not count, even if `forward` does not pass them on.
        observer: For the sites that have none of their own: a name, a mapping of `kind` and its settings, or an
            `Observer`.
        forward: Runs one batch through the model, if none of those forms fits.
    """
    if not isinstance(observer := as_range_source(observer), Observer):
        raise SettingError(
            "observer: A delayed scale follows training, so it cannot calibrate. Give it to a Quantizer."
        )
    check_batches(batches)
    catch_up(model)
    batches = iter(batches)
    first = list(itertools.islice(batches, 1))
    if first:
        find_sites(model, first[0], forward)
    chosen = [each for each in quantizers_of(model) if _needs_calibration(each)]
    if not chosen and not _causal_recipes(model):
        warnings.warn(
            "Nothing to calibrate: no activation has a scale per tensor or channel, as uint8 has.", stacklevel=2
        )
        return model
    if not first:
        raise SettingError("calibrate needs at least one batch.")
    with _calibrating_recipes(model):
        calibrate_sites(model, chosen, itertools.chain(first, batches), observer, forward)
    return model


def _causal_recipes(model: nn.Module) -> dict[LayerMatmuls, list[Tensor]]:
    """The recipes that take a fixed scale in eval mode, each with the numbers that this follows from."""
    found = {
        module: [site.largest for site in module.causal_operands().values() if site.largest is not None]
        for module in model.modules()
        if isinstance(module, LayerMatmuls)
    }
    return {module: largest for module, largest in found.items() if largest}


@contextmanager
def _calibrating_recipes(model: nn.Module) -> Iterator[None]:
    recipes = _causal_recipes(model)
    try:
        for module, numbers in recipes.items():
            for largest in numbers:
                largest.zero_()
            module.prepare_scoring()
            module.is_calibrating = True
        yield
    finally:
        for module in recipes:
            module.is_calibrating = False
            module.prepare_scoring()


def _needs_calibration(quantizer: Quantizer) -> bool:
    if quantizer.observer is None:
        return quantizer.can_be_calibrated
    return isinstance(quantizer.observer, Observer)


def check_batches(batches: object) -> None:
    """Raise for a single batch, whose rows or keys would be taken for batches."""
    if isinstance(batches, Tensor | Mapping):
        raise SettingError("batches must be an iterable of batches. Put a single batch in a list.")


def observed(model: nn.Module) -> dict[str, Quantizer]:
    """By name, the quantizers that have an observer which calibration can fix."""
    modules = model.named_modules()
    return {name: q for name, q in modules if isinstance(q, Quantizer) and isinstance(q.observer, Observer)}


def calibrate_sites(
    model: nn.Module,
    chosen: list[Quantizer],
    batches: Iterable[Any],
    observer: ObserverLike = "minmax",
    forward: Callable[[Any], object] | None = None,
) -> None:
    """Calibrate the `chosen` quantizers, while the others quantize as usual. An error puts the old ranges back."""
    before = {quantizer: quantizer.observer for quantizer in chosen}
    states = {own: (dict(own._buffers), own.frozen) for own in before.values() if isinstance(own, Observer)}
    observers: dict[Quantizer, Observer] = {}
    first: list[Any] = []
    run = forward or runner_of(model)
    checking = nullcontext() if all(quantizer.is_parameter for quantizer in chosen) else refusing_zeros(model)
    try:
        with in_eval_mode(model), torch.no_grad(), cached_weights(model), checking:
            for quantizer in chosen:
                observers[quantizer] = _begin(quantizer, observer, device_of(model))
            for batch in batches:
                first = first or [batch]
                with padding_of(model, batch):
                    run(batch)
        for quantizer, own in observers.items():
            own.settle(cast(ElementCodec, quantizer.forward_codec))
            own.freeze()
            own.is_calibrating = False
        fill_empty_ranges(model, _largest_seen(observers), lambda: run(first[0]))
    except BaseException:
        for quantizer, source in before.items():
            quantizer.observer = source
        for own, (buffers, frozen) in states.items():
            own._buffers.update(buffers)
            own.frozen = frozen
        raise
    finally:
        for own in observers.values():
            own.is_calibrating, own.largest_seen = False, None


def _largest_seen(observers: Mapping[Quantizer, Observer]) -> dict[Quantizer, float]:
    """For each activation that has one range and has run, the largest magnitude that it has seen."""
    return {
        site: float(own.largest_seen)
        for site, own in observers.items()
        if own.largest_seen is not None and not own.largest_seen.is_meta and not site.is_parameter
        if own.reach is not None and cast(ElementCodec, site.forward_codec).scale != "channel"
    }


def find_sites(model: nn.Module, batch: Any, forward: Callable[[Any], object] | None = None) -> None:
    """Create the sites of the model's calls, if it may have any, by a pass that has no other effect."""
    if families_of(model):
        with without_side_effects(device_of(model)), in_eval_mode(model):
            (forward or runner_of(model))(batch)


def _begin(quantizer: Quantizer, observer: ObserverLike, device: torch.device | None) -> Observer:
    """Start the quantizer's observer afresh. One that has none of its own gets a copy of `observer`."""
    is_new = quantizer.observer is None or quantizer.observer.is_provisional
    if is_new:
        quantizer.set_observer(observer)
    own = cast(Observer, quantizer.observer)
    if is_new:
        own.is_provisional = True
        own.to(device)  # even if this site never runs
    own.reset()
    own.is_calibrating = True
    return own


def runner_of(model: nn.Module) -> Callable[[Any], object]:
    """A function that runs one batch, in any of the forms that `calibrate` takes, through `model`."""
    device = device_of(model)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    def run(batch: Any) -> object:
        if isinstance(batch, Mapping):
            return model(**{name: moved(value) for name, value in batch.items()})
        return model(moved(batch[0] if isinstance(batch, tuple | list) else batch))

    return run
