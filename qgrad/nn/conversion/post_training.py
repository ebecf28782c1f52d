"""The two recipes that are built on calibration: PTQ and QAT."""

from collections.abc import Callable, Iterable
from typing import Any

from qgrad.common.copies import Model
from qgrad.errors import check_whole
from qgrad.nn.conversion.calibration import calibrate
from qgrad.nn.conversion.convert import quantize_model, recover
from qgrad.nn.quantizers.quantizer import Quantizer
from qgrad.nn.quantizers.ranges import ObserverLike, as_range_source
from qgrad.nn.rules.policy import Policy, Rule


def integer_quantizers(
    weight_bits: int, activation_bits: int, observer: ObserverLike
) -> tuple[Quantizer | None, Quantizer | None]:
    """The quantizers of parameters and of activations for so many bits; 0 means float."""
    check_whole("weight_bits", weight_bits, 0, 8)
    check_whole("activation_bits", activation_bits, 0, 8)
    observer = as_range_source(observer)
    learned = observer if observer.is_learned else None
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
    *,
    integer_inference: bool = False,
    power_of_two: bool = False,
    multipliers: bool = False,
) -> Model:
    """Post-training quantization of a float model, in place: quantize it to integers, and calibrate it.

    It keeps a copy of the weights on the CPU, so `recover` gives the float model back.

    Args:
        batches: The calibration data, as for `calibrate`.
        weight_bits: Weights and biases become `intN@channel`, or `sign` at 1 bit. It is at most 8, and 0 means float.
        activation_bits: The outputs of layers with parameters become `uintN`, with no gradient where they are clipped.
            It is at most 8, and 0 means float.
        observer: Finds the outputs' ranges. With `lsq`, the weights learn their scales too.
        integer_inference: Round where a chip does, as in `Policy`. BatchNorm is then folded, and biases are `int32`.
        power_of_two, multipliers: As in `Policy`. They need `integer_inference`.
    """
    weights, activations = integer_quantizers(weight_bits, activation_bits, observer)
    rule = Rule(weight=weights, bias="int32" if integer_inference else weights, output=activations)
    flags = {"integer_inference": integer_inference, "power_of_two": power_of_two, "multipliers": multipliers}
    policy = Policy({}, rule, {}, fold_bn=integer_inference, **flags)
    quantize_model(model, policy if integer_inference else rule, keep_original=True)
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
    *,
    integer_inference: bool = False,
    power_of_two: bool = False,
    multipliers: bool = False,
) -> Model:
    """Quantization-aware training, in place: `ptq`, whose arguments it takes, and then your fine-tuning.

    Args:
        fine_tune: Trains the quantized model, which it gets in training mode. It should make its own optimizer, so that
            this holds any folded weights and learned scales.
    """
    options = {"integer_inference": integer_inference, "power_of_two": power_of_two, "multipliers": multipliers}
    fine_tune(ptq(model, batches, weight_bits, activation_bits, observer, **options).train())
    return model
