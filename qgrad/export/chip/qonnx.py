"""A program as a QONNX graph: float operators between `Quant` nodes, in the forms that FINN and hls4ml read."""

import importlib.util
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qgrad.common.files import replacing
from qgrad.export.chip.calls import bound
from qgrad.export.chip.lowering import FLOAT32_BITS, Lowered, lower
from qgrad.export.chip.npz import table_of
from qgrad.export.chip.program import Constant, Layer
from qgrad.export.chip.signals import as_images
from qgrad.export.integer_formats import IntegerFormat
from qgrad.export.onnx_files.graphs import OUTPUT, Nodes, check_closeness, stamp
from qgrad.export.report import Exported, refuse
from qgrad.export.twin import agreement, leaving_no_trace
from qgrad.nn.layers.packed_parameters import listed

_DOMAIN, _OPSET, _IR_VERSION = "qonnx.custom_op.general", 13, 8
_ROUNDINGS = {"nearest": "ROUND", "floor": "FLOOR", "ceil": "CEIL", "toward_zero": "DOWN", "nearest_away": "HALF_UP"}
_FUNCTIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh"}
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}


def write_qonnx(
    model: nn.Module, example: Tensor, path: Path, about: Mapping[str, Any], batch_size: int | None = None
) -> Exported:
    """QONNX's tools need every shape, so the file is for batches of one size: by default the example's."""
    nodes = Nodes("qonnx")
    with leaving_no_trace():
        lowered = lower(model, example, "QONNX")
    layers, notes = lowered.program.layers, list(lowered.notes)
    is_wide = lowered.program.is_dyadic and (wide := lowered.program.wider_than(FLOAT32_BITS))
    if is_wide:
        notes.append(
            f"qonnx's executor sums in float32, which cannot hold every sum of {listed([each.name for each in wide])}. "
            "The integers of FINN and hls4ml can."
        )
    if modes := {each.format.rounding for each in layers if each.is_rounded} - {"nearest", "floor"}:
        notes.append(f"hls4ml rounds only to nearest and down, not {' or '.join(sorted(modes))}.")
    table = table_of(lowered)
    if (images := as_images(lowered)) is not None:
        lowered = images
        notes.append("The file takes each signal as an image of width 1, so give its input a last axis of that length.")
    graph = stamp(_Graph(nodes, lowered, batch_size or len(lowered.batch)).model(), about)
    check, is_exact = "qonnx is not installed, so the file was not run.", None
    if importlib.util.find_spec("qonnx") is not None:
        ours = lowered.outputs.float().numpy()
        theirs = _executed(_Graph(Nodes("qonnx"), lowered, len(ours)).model(), lowered)
        check, is_exact = f"qonnx's executor {agreement(ours, theirs)}", np.array_equal(ours, theirs)
        has_floats = any(each.operation in ("lookup", "avg_pool") for each in layers)
        check_closeness(ours, theirs, check, lowered.program.is_dyadic and not is_wide and not has_floats)
    with replacing(path) as draft:
        draft.write_bytes(graph.SerializeToString())
    return Exported(path, table, tuple(notes), check, is_exact)


def _executed(graph: Any, lowered: Lowered) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.core.onnx_exec import execute_onnx

        return execute_onnx(ModelWrapper(graph), {"input": lowered.batch.float().numpy()})[OUTPUT]


class _Graph:
    def __init__(self, nodes: Nodes, lowered: Lowered, batch: int) -> None:
        self.nodes, self.layers, self.batch = nodes, lowered.program.layers, batch
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.obstacles: dict[str, list[str]] = {}

    def model(self) -> Any:
        results: dict[Layer, str] = {}
        for layer in self.layers:
            results[layer] = self._layer(layer, [results[each] for each in layer.inputs] or ["input"])
        refuse("QONNX", self.obstacles)
        onnx, made = self.nodes.onnx, self.nodes.made
        self.shapes[OUTPUT] = self.shapes.pop(made[-1].output[0])
        made[-1].output[0] = OUTPUT
        self.shapes["input"] = (self.batch, *self.layers[0].shape)
        typed = {name: (onnx.TensorProto.FLOAT, shape) for name, shape in self.shapes.items()}
        typed |= {each.name: (each.data_type, tuple(each.dims)) for each in self.nodes.constants}
        known = {name: onnx.helper.make_tensor_value_info(name, *own) for name, own in typed.items()}
        ends = [known.pop("input")], [known.pop(OUTPUT)]
        graph = onnx.helper.make_graph(made, "qgrad", *ends, self.nodes.constants, value_info=list(known.values()))
        opsets = [onnx.helper.make_opsetid("", _OPSET), onnx.helper.make_opsetid(_DOMAIN, 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _node(self, kind: str, layer: Layer, *inputs: str, shape: Any = None, **attributes: Any) -> str:
        """A node whose result has `shape` after the batch's axis; by default the layer's."""
        result = self.nodes.add(kind, layer.name, *inputs, **attributes)
        self.shapes[result] = (self.batch, *(layer.shape if shape is None else shape))
        return result

    def _number(self, layer: Layer, value: Any, dtype: Any = np.float32) -> str:
        return self.nodes.constant(f"{layer.name}.constant", np.asarray(value, dtype))

    def _refuse(self, layer: Layer, reason: str) -> None:
        self.obstacles.setdefault(reason, []).append(layer.name)

    def _layer(self, layer: Layer, inputs: list[str]) -> str:
        result = (
            inputs[0]
            if layer.operation in ("input", "rescale")
            else getattr(self, f"_{layer.operation}")(layer, *inputs)
        )
        if layer.clamp is not None:
            low, high = layer.clamp
            top = float(layer.format.values(torch.tensor(layer.format.high)).max())
            if low == 0 and (high == math.inf or (high >= top and layer.format.overflow == "saturate")):
                result = self._node("Relu", layer, result)
            else:
                result = self._node("Clip", layer, result, self._number(layer, low), self._number(layer, high))
        if layer.is_rounded:
            self._check_rounding(layer)
            if layer.format.low == layer.format.high:  # a range of nothing but zero
                result = self._node("Mul", layer, result, self._number(layer, 0))
            result = self._quant(layer.name, result, layer.format, _ROUNDINGS.get(layer.format.rounding, "ROUND"))
            self.shapes[result] = (self.batch, *layer.shape)
        return result

    def _check_rounding(self, layer: Layer) -> None:
        format_ = layer.format
        is_shifted = format_.rounding in ("toward_zero", "nearest_away") and float(format_.zero_point) != 0
        if format_.rounding not in _ROUNDINGS or is_shifted:
            self._refuse(layer, f"Quant cannot round as {format_.name} does. Round to nearest, or use --format npz.")
        if format_.overflow == "wrap":
            self._refuse(layer, f"Quant saturates, and {format_.name} wraps. Drop :wrap, or use --format npz.")
        if format_.bits == 1 and format_.signed:
            self._refuse(layer, f"Quant reads one signed bit as -1 and 1, unlike {format_.name}. Use two bits.")

    def _quant(self, name: str, x: str, format_: IntegerFormat, rounding: str = "ROUND") -> str:
        parts = {"scale": format_.scale, "zero_point": format_.zero_point, "bits": torch.tensor(format_.bits)}
        own = [
            self.nodes.constant(f"{name}.{part}", (value.reshape(()) if value.numel() == 1 else value).float().numpy())
            for part, value in parts.items()
        ]
        is_narrow = format_.signed and format_.low > -(2 ** (format_.bits - 1))
        options = {"signed": int(format_.signed), "narrow": int(is_narrow), "rounding_mode": rounding}
        return self.nodes.add("Quant", name, x, *own, domain=_DOMAIN, **options)

    def _constant(self, layer: Layer, role: str, constant: Constant, turned: bool = False) -> str:
        codes, format_ = constant
        values, name = format_.values(codes), f"{layer.name}.{role}"
        if not torch.equal(format_.nearest_codes(values.float()), codes) and format_.is_dyadic:
            self._refuse(layer, "QONNX holds float32, which has too few bits for its weight or bias. Use --format npz.")
        if format_.bits == 1 and format_.signed:
            self._refuse(layer, f"Quant reads one signed bit as -1 and 1, unlike {format_.name}. Use sign.")
        if turned:
            scale, zero_point = (x.T if x.dim() == 2 else x for x in (format_.scale, format_.zero_point))
            values, format_ = values.T, replace(format_, scale=scale, zero_point=zero_point)
        result = self._quant(name, self.nodes.constant(name, values.float().numpy()), format_)
        self.shapes[result] = tuple(values.shape)
        return result

    def _parameters(self, layer: Layer, turned: bool) -> list[str]:
        assert layer.weight is not None
        if layer.narrow is not None:
            self._refuse(layer, f"QONNX's sums are exact, unlike those in {layer.narrow.codec}. Use --format npz.")
        weight = self._constant(layer, "weight", layer.weight, turned)
        return [weight] if layer.bias is None else [weight, self._constant(layer, "bias", layer.bias)]

    def _linear(self, layer: Layer, x: str) -> str:
        weight, *bias = self._parameters(layer, turned=True)
        product = self._node("MatMul", layer, x, weight)
        return self._node("Add", layer, product, *bias) if bias else product

    def _conv(self, layer: Layer, x: str) -> str:
        options = {"dilations": layer.settings["dilation"], "group": layer.settings["groups"], **_windows(layer)}
        return self._node("Conv", layer, x, *self._parameters(layer, turned=False), **options)

    def _max_pool(self, layer: Layer, x: str) -> str:
        return self._node("MaxPool", layer, x, **_windows(layer))

    def _avg_pool(self, layer: Layer, x: str) -> str:
        settings, (channels, *lengths) = layer.settings, layer.inputs[0].shape
        spans = zip(lengths, settings["padding"], settings["kernel"], settings["stride"], strict=True)
        shape = channels, *((length + sum(pair) - size) // step + 1 for length, pair, size, step in spans)
        pooled = self._node("AveragePool", layer, x, shape=shape, count_include_pad=1, **_windows(layer))
        return pooled if shape == layer.shape else self._reshape(layer, pooled)

    def _reshape(self, layer: Layer, x: str) -> str:
        if len(layer.shape) == 1:
            return self._node("Flatten", layer, x, axis=1)
        return self._node("Reshape", layer, x, self._number(layer, [-1, *layer.shape], np.int64))

    def _transpose(self, layer: Layer, x: str) -> str:
        return self._node("Transpose", layer, x, perm=[0, *(axis + 1 for axis in layer.settings["axes"])])

    def _gather(self, layer: Layer, x: str) -> str:
        count = math.prod(layer.inputs[0].shape)
        flat = self._node("Flatten", layer, x, shape=(count,), axis=1)
        padded = self._node("Pad", layer, flat, self._number(layer, [0, 0, 0, 1], np.int64), shape=(count + 1,))
        return self._node(
            "Gather", layer, padded, self._number(layer, layer.settings["indices"].numpy(), np.int64), axis=1
        )

    def _add(self, layer: Layer, a: str, b: str) -> str:
        return self._node("Add" if layer.settings["signs"][1] > 0 else "Sub", layer, a, b)

    def _mul(self, layer: Layer, a: str, b: str) -> str:
        return self._node("Mul", layer, a, b)

    def _concat(self, layer: Layer, *inputs: str) -> str:
        return self._node("Concat", layer, *inputs, axis=layer.settings["axis"] + 1)

    def _lookup(self, layer: Layer, x: str) -> str:
        function, (args, kwargs) = layer.settings["function"], layer.settings["arguments"]
        if function in _FUNCTIONS:
            return self._node(_FUNCTIONS[function], layer, x)
        if function == "leaky_relu":
            return self._node(
                "LeakyRelu", layer, x, alpha=float(bound("negative_slope", args, kwargs).get("negative_slope", 0.01))
            )
        if function == "elu":
            return self._node("Elu", layer, x, alpha=float(bound("alpha", args, kwargs).get("alpha", 1)))
        if function in _ARITHMETIC and len(args) == 1 and not kwargs:
            return self._node(_ARITHMETIC[function], layer, x, self._number(layer, args[0]))
        if function in ("hardsigmoid", "hardswish", "silu"):
            gate = (
                self._node("Sigmoid", layer, x)
                if function == "silu"
                else self._node("HardSigmoid", layer, x, alpha=1 / 6, beta=0.5)
            )
            return gate if function == "hardsigmoid" else self._node("Mul", layer, x, gate)
        self._refuse(layer, f"{function} has no operator that QONNX's tools read. Use relu, or --format npz.")
        return x


def _windows(layer: Layer) -> dict[str, Any]:
    starts, ends = zip(*layer.settings["padding"], strict=True)
    return {"kernel_shape": layer.settings["kernel"], "strides": layer.settings["stride"], "pads": [*starts, *ends]}
