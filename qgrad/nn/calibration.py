"""Fixing ranges from data, and the two recipes that are built on it."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qgrad.codecs.ranged import takes_a_range
from qgrad.errors import SettingError, check_whole
from qgrad.nn.convert import Model, quantize_model, recover
from qgrad.nn.coverage import quantizers_of
from qgrad.nn.observers import LearnedScale, ObserverLike, as_observer
from qgrad.nn.operands import MatmulSite
from qgrad.nn.policy import Rule
from qgrad.nn.quantizer import PARAMETER_ROLES, Quantizer


def calibrate(
    model: Model,
    batches: Iterable[Any],
    observer: ObserverLike = "minmax",
    *,
    forward: Callable[[Any], object] | None = None,
) -> Model:
    """Observe the ranges of activations over `batches`, in eval mode and in float, then freeze them.

    This covers activations with a scale per tensor or channel, and any site with an observer. The ranges become
    part of the `state_dict`.

    Args:
        batches: Tensors, tuples that begin with the input (as a DataLoader's do), or keyword arguments.
        observer: For the sites that have none of their own.
        forward: Runs one batch through the model, if none of those forms fits.
    """
    observer = as_observer(observer)
    chosen = [
        q
        for q in quantizers_of(model)
        if q.observer
        or (takes_a_range(q.forward_codec) and q.role not in PARAMETER_ROLES and not isinstance(q, MatmulSite))
    ]
    if not chosen:
        warnings.warn(
            "Nothing to calibrate: no activation has a scale per tensor or channel, as uint8 has.", stacklevel=2
        )
        return model
    if isinstance(batches, Tensor | Mapping):
        raise SettingError("batches must be an iterable of batches. Put a single batch in a list.")
    batches = iter(batches)
    first = list(itertools.islice(batches, 1))
    if not first:
        raise SettingError("calibrate needs at least one batch.")
    modes = {module: module.training for module in model.modules()}
    before = [(q, q.observer, q.observer and (dict(q.observer._buffers), q.observer.frozen)) for q in chosen]
    device = _device_of(model)
    try:
        for quantizer in chosen:
            _begin(quantizer, observer, device)
        model.eval()
        with torch.no_grad():
            for batch in itertools.chain(first, batches):
                (forward or _runner(model))(batch)
        for quantizer in chosen:
            _finish(quantizer)
    except BaseException:
        for quantizer, own, state in before:
            quantizer.observer = own
            if own is not None and isinstance(state, tuple):
                own._buffers.update(state[0])
                own.frozen = state[1]
        raise
    finally:
        for quantizer in chosen:
            quantizer.calibrating = False
        for module, training in modes.items():
            module.training = training
    return model


def _device_of(model: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in model.parameters()), None)


def _begin(quantizer: Any, observer: ObserverLike, device: torch.device | None) -> None:
    if quantizer.observer is None or quantizer.observer.is_provisional:
        quantizer.set_observer(observer)
        quantizer.observer.is_provisional = True
        quantizer.observer.to(device)  # even if no batch reaches this site
    quantizer.observer.reset()
    quantizer.calibrating = True


def _finish(quantizer: Any) -> None:
    quantizer.observer.settle(quantizer.forward_codec)
    quantizer.observer.freeze()


def _runner(model: nn.Module) -> Callable[[Any], object]:
    device = _device_of(model)

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    def run(batch: Any) -> object:
        if isinstance(batch, Mapping):
            return model(**{name: moved(value) for name, value in batch.items()})
        return model(moved(batch[0] if isinstance(batch, tuple | list) else batch))

    return run


def integer_quantizers(
    weight_bits: int, activation_bits: int, observer: ObserverLike
) -> tuple[Quantizer | None, Quantizer | None]:
    """The quantizers of parameters and of activations for so many bits; 0 means float."""
    check_whole("weight_bits", weight_bits, 0, 8)
    check_whole("activation_bits", activation_bits, 0, 8)
    observer = as_observer(observer)
    learned = observer if isinstance(observer, LearnedScale) else None
    weights = Quantizer("sign") if weight_bits == 1 else None
    if weight_bits > 1:
        weights = Quantizer(f"int{weight_bits}@channel", observer=learned)
    activations = (
        Quantizer(f"uint{activation_bits}", zero_clipped_grad=True, observer=observer) if activation_bits else None
    )
    return weights, activations


def ptq(
    model: Model,
    batches: Iterable[Any],
    weight_bits: int = 8,
    activation_bits: int = 8,
    observer: ObserverLike = "minmax",
) -> Model:
    """Post-training quantization of a float model, in place; `recover` gives the float model back.

    Parameters become symmetric integers per channel (`sign` at 1 bit), and outputs affine integers whose ranges
    are calibrated on `batches`. 0 bits leaves that role in float.
    """
    weights, activations = integer_quantizers(weight_bits, activation_bits, observer)
    quantize_model(model, Rule(weight=weights, bias=weights, output=activations), keep_original=True)
    try:
        return calibrate(model, batches) if activations else model
    except BaseException:
        recover(model)
        raise


def qat(
    model: Model,
    batches: Iterable[Any],
    fine_tune: Callable[[Model], object],
    weight_bits: int = 8,
    activation_bits: int = 8,
    observer: ObserverLike = "histogram",
) -> Model:
    """Quantization-aware training: `ptq`, then `fine_tune(model)`, which should make its own optimizer."""
    fine_tune(ptq(model, batches, weight_bits, activation_bits, observer).train())
    return model
