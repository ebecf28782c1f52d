"""What pickled models and optimizers of earlier releases need: their classes' old paths, and today's attributes."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# By a module that pickles name: the module that now has its classes, and their names. "Old>New" is a new name too.
_MOVED: list[tuple[str, str, str]] = [
    ("subclassing", "common.subclassing", "_blank_instance"),
    ("codecs.codebook", "codecs.formats.codebook", "Codebook"),
    ("codecs.fixed_point", "codecs.formats.fixed_point", "FixedPoint"),
    ("codecs.integer", "codecs.formats.integer", "Integer"),
    ("codecs.minifloat", "codecs.formats.minifloat", "Minifloat"),
    ("codecs.s2fp8", "codecs.formats.s2fp8", "S2FP8"),
    ("codecs.sign", "codecs.formats.sign", "Sign"),
    ("codecs.smaq", "codecs.formats.smaq", "SmaQ"),
    ("codecs.packed", "codecs.base", "Packed"),
    ("codecs.function", "codecs.wrappers.function", "FunctionCodec"),
    ("codecs.square", "codecs.wrappers.square", "Square"),
    ("codecs.already_coded", "codecs.stored", "AlreadyCoded>StoredWeight Fingerprint"),
    ("codecs.already_coded", "migrations.pickles", "Ledger"),
    ("nn.accumulation", "nn.products.accumulation", "Accumulator>NarrowAccumulator"),
    ("nn.attached", "nn.layers.base", "QuantizedLayer"),
    (
        "nn.attention",
        "nn.layers.attention",
        "Attention QuantizedMultiheadAttention _CallsOutProj keep_children_running",
    ),
    ("nn.convert", "nn.conversion.record", "_Conversion>Conversion"),
    ("nn.conversion.convert", "nn.conversion.record", "_Conversion>Conversion"),
    ("nn.conversion.late_layers", "migrations.pickles", "LateLayers"),
    ("nn.conversion.survey", "nn.conversion.first_pass", "FirstPass FloatOperation"),
    ("nn.layers", "nn.layers.stock", "QuantizedLinear QuantizedConv1d QuantizedConv2d QuantizedConv3d _Convolution"),
    ("nn.layers", "nn.layers.stock", "QuantizedBatchNorm1d QuantizedBatchNorm2d QuantizedBatchNorm3d _BatchNorm"),
    ("nn.layers", "nn.layers.stock", "_Add _Bilinear _ChannelsSecond _Embedding _FeaturesLast _Masking _Multiplies"),
    ("nn.layers", "nn.layers.stock", "_Recurrent _Spatial1d _Spatial2d _Spatial3d"),
    ("nn.layers", "nn.layers.stock", "_TransposedConvolution _TransposedLinear"),
    ("nn.layers.shared_histories", "nn.layers.data_parallel", "_after_forward"),
    ("nn.matmuls", "nn.products.matmuls", "LayerMatmuls"),
    ("nn.modules", "nn.layers.modules", "Add MCDropout MCDropout1d MCDropout2d MCDropout3d mc_dropout"),
    ("nn.observers", "nn.quantizers.observers", "LeastSquares MinMax MovingAverage Percentile"),
    ("nn.observers", "nn.quantizers.learned_scale", "LearnedScale"),
    ("nn.operands", "nn.products.operands", "MatmulSite OperandSite"),
    ("nn.operands", "nn.quantizers.ranges", "History"),
    ("nn.policy", "nn.rules.policy", "Policy Rule _Unset"),
    ("nn.quantizer", "nn.quantizers.quantizer", "Quantizer"),
    ("nn.recipes", "nn.products.recipes", "Matmuls Operand"),
    ("nn.rewrite", "nn.conversion.replace", "Changes"),
    ("optim.accumulators", "optim.master_weights", "Accumulator>MasterWeights"),
    ("optim.buffers", "optim.state.buffers", "BufferMap"),
    ("optim.held", "optim.state.packed_tensor", "Held>PackedTensor"),
    ("optim.state.inventory", "optim.inventory", "Inventory"),
    ("optim.master_weights", "optim.master_weights", "StandIn>MasterWeights"),
    ("optim.packing", "optim.packed_state", "PackedState"),
    ("optim.plan", "optim.settings", "Kahan Planner"),
    ("tasks.gpt", "tasks.models.gpt", "Block GPT"),
    ("tasks.resnet", "tasks.models.resnet", "BasicBlock Bottleneck"),
]


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"qgrad.{module}"), name)


def open_old_paths() -> None:
    """Let pickle find each of those names under its old module. Nothing is imported until it asks."""
    places: dict[str, dict[str, tuple[str, str]]] = {}
    for old, new, names in _MOVED:
        for name in names.split():
            places.setdefault(f"qgrad.{old}", {})[name.split(">")[0]] = new, name.split(">")[-1]
    for old, found in places.items():
        vars(sys.modules.setdefault(old, ModuleType(old)))["__getattr__"] = _finder(old, found)


def _finder(module: str, places: dict[str, tuple[str, str]]) -> Callable[[str], Any]:
    def find(name: str) -> Any:
        if name not in places:
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        return _find(*places[name])

    return find


class Ledger:
    """Version 2 kept an optimizer's declarations of stored weights in one of these, as `records`."""


class LateLayers:
    """One of the hooks that version 2 gave a quantized model."""

    def check(self, *_: object) -> None:
        """The model's `Conversion` does this now."""


def take_conversion(model: Any) -> Any:
    """Versions 1 and 2 kept a model's `Conversion` in an attribute. Remove it from there, and return it."""
    return vars(model).pop("_qgrad_conversion", None)


def quantizer_state(state: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 held a quantizer's address as strings, and much that is now its layer's."""
    if "address" not in state:
        strings = (state.pop(name, None) for name in ("path", "role", "parameter_name"))
        state["address"] = _find("metrics.site", "Address").parse(*strings)
        for name in ("packed", "seen", "calibrating", "keeps_coded_weight"):
            state.pop(name, None)
    for holder, name in ((state["_modules"], "observer"), (state, "_displaced")):
        if type(holder.get(name)).__name__ == "RoomForBias":  # it was an observer, and is now a floor under any
            state["floor"], holder[name] = holder[name], None
    return state


def layer_state(state: dict[str, Any]) -> dict[str, Any]:
    """The declarations of stored weights were on the parameters in version 1, and on their quantizers in version 2."""
    if "_stored" in state:
        return state
    stored = {}
    for name, quantizer in state["quantizers"].items():
        if (declaration := vars(quantizer).pop("_already_coded", None)) is not None:
            stored[name] = declaration
        elif mark := getattr(state["_parameters"].get(name), "_qgrad_stored", None):
            fingerprint = _find("codecs.fingerprint", "Fingerprint")(mark[2], is_sum=True)
            stored[name] = _find("codecs.stored", "StoredWeight")(
                _find("codecs.coding", "Coding")(*mark[:2]), fingerprint
            )
    kept = {name: value for name, value in state.items() if name not in ("tf32_exposure", "_has_packed")}
    return kept | {"_stored": stored, "_call_numbers": _find("nn.calls.numbering", "CallNumbers")()}


def matmuls_state(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 pickled the Hadamard matrices, and not their widths."""
    if "_mixers" in state:
        state["_hadamard_widths"] = {name: len(matrix) for name, matrix in state.pop("_mixers").items()}
    return state
