"""Standard ONNX. torch's exporter traces the model with a mark at each site, and then the marks become nodes."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qgrad.common.extras import from_extra
from qgrad.common.files import replacing
from qgrad.errors import SettingError
from qgrad.export.integer_formats import address_of
from qgrad.export.onnx_files.graphs import OUTPUT, Nodes, check_closeness, stamp
from qgrad.export.onnx_files.sites import NEWER_OPSET, USUAL_OPSET, Activation, Floats, Integers, Replacement, Survey
from qgrad.export.report import Exported, refuse
from qgrad.export.twin import agreement, as_batch, dtype_of, leaving_no_trace, twin_of
from qgrad.nn.conversion.coverage import coverage
from qgrad.nn.conversion.pack import unpack
from qgrad.nn.layers.nested import map_floats
from qgrad.nn.layers.packed_parameters import listed
from qgrad.nn.quantizers.calibration import find_sites
from qgrad.nn.quantizers.quantizer import Quantizer

_MARKS = "qgrad"
_LARGEST_FILE = 2**31 - 1  # protobuf's

Inputs = dict[str, Tensor]


class _Marked(Quantizer):
    number: int

    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{_MARKS}::Site", (x,), {"number": self.number}, dtype=x.dtype, shape=x.shape, version=1
        )


class _Flat(nn.Module):
    """Takes its inputs in a row, and returns the float tensors among the model's results."""

    def __init__(self, model: nn.Module, keywords: list[str] | None) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        own = [x.clone() for x in inputs] if not torch.compiler.is_compiling() else inputs
        result = self.model(*own) if self.keywords is None else self.model(**dict(zip(self.keywords, own, strict=True)))
        found: list[Tensor] = []
        map_floats(lambda x: found.append(x) or x, dict(result) if isinstance(result, Mapping) else result)  # type: ignore[func-returns-value]
        return tuple(found) or (result,)


def write_standard(model: nn.Module, example: Any, path: Path, about: Mapping[str, Any]) -> Exported:
    """The first axis of each input counts examples, and is left free."""
    from_extra("onnxscript", "onnx")
    with leaving_no_trace():
        twin = twin_of(model)
        inputs = _named(example, dtype := dtype_of(twin))
        flat = _Flat(twin, list(inputs) if isinstance(example, Mapping) else None).eval()
        find_sites(twin, None, lambda _: flat(list(inputs.values())))
        survey = Survey(twin)
        outputs = flat(list(inputs.values()))
        survey.close()
        refuse("ONNX", survey.obstacles)
        if not all(
            map(torch.equal, *([x.nan_to_num() for x in own] for own in (outputs, flat(list(inputs.values())))))
        ):
            raise SettingError("The model gives other outputs each time, as under Monte Carlo dropout. ONNX would not.")
        notes = _notes(twin, survey, dtype)
        inputs = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
        graph = stamp(_traced(flat, survey, inputs, len(outputs)), about)
    if graph.ByteSize() > _LARGEST_FILE:
        raise SettingError("The model takes over 2 GB, more than one ONNX file holds. Use --format hf, or fewer bits.")
    content = graph.SerializeToString()
    check, is_exact = "onnxruntime is not installed, so the file was not run.", None
    if importlib.util.find_spec("onnxruntime") is not None:
        check, is_exact = _check(content, inputs, outputs)
    with replacing(path) as draft:
        draft.write_bytes(content)
    return Exported(path, _contents(survey, len(content)), tuple(notes), check, is_exact)


def _named(example: Any, dtype: torch.dtype) -> Inputs:
    if isinstance(example, list | tuple):
        example = {f"input{at}" if at else "input": x for at, x in enumerate(example)}
    given = example if isinstance(example, Mapping) and example else {"input": example}
    return {name: as_batch(x, dtype) for name, x in given.items()}


def _traced(flat: _Flat, survey: Survey, inputs: Inputs, outputs: int) -> Any:
    unpack(flat)
    flat.float()
    for number, site in enumerate(survey.replacements):
        site.__class__, site.number = _Marked, number
    replacements = list(survey.replacements.values())
    opset = max((each.opset for each in replacements), default=USUAL_OPSET)
    if opset == NEWER_OPSET:  # there onnxruntime's optimizer fails on an int8 that is pooled or reshaped
        replacements = [each.unsigned() if isinstance(each, Activation) else each for each in replacements]
    pair = [torch.cat([x[:1], x[-1:]]) for x in inputs.values()]  # torch takes a size of 1 for a constant
    batch = torch.export.Dim.DYNAMIC
    try:
        with _quiet():
            program: Any = torch.onnx.export(
                flat,
                (pair,),
                input_names=list(inputs),
                output_names=[f"{OUTPUT}{at or ''}" for at in range(outputs)],
                opset_version=opset,
                dynamic_shapes=([{0: batch} for _ in pair],),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise SettingError(f"torch's exporter cannot trace this model with a free batch size: {reason}") from error
    return _with_nodes(program.model_proto, replacements)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _with_nodes(model: Any, replacements: list[Replacement]) -> Any:
    """Put each site's nodes in the place of its marks, and drop the float weights that nothing reads any more."""
    graph = model.graph
    floats = {each.name for each in graph.initializer}
    nodes = Nodes("onnx", {*floats, *(name for node in graph.node for name in (node.name, *node.input, *node.output))})
    constants: dict[int, str] = {}
    for node in graph.node:
        if node.domain != _MARKS:
            nodes.made.append(node)
            continue
        replacement, before = replacements[number := node.attribute[0].i], len(nodes.made)
        result = constants.get(number) or replacement.write(nodes, node.input[0])
        if len(nodes.made) == before:
            nodes.add("Identity", replacement.name, result)
        nodes.made[-1].output[0] = node.output[0]
        if not isinstance(replacement, Activation):
            constants[number] = node.output[0]
    needed, kept = {each.name for each in graph.output}, []
    for node in reversed(nodes.made):
        if needed.intersection(node.output):
            del node.metadata_props[:]  # stack traces, with the paths of this machine
            kept.append(node)
            needed.update(_read_by(node))
    parts = {
        "node": reversed(kept),
        "initializer": [each for each in (*graph.initializer, *nodes.constants) if each.name in needed],
        "value_info": [each for each in graph.value_info if each.name in needed],
    }
    bare = nodes.onnx.GraphProto(name="qgrad", input=graph.input, output=graph.output, **parts)
    symbol = bare.input[0].type.tensor_type.shape.dim[0].dim_param
    for each in (*bare.input, *bare.output, *bare.value_info):
        del each.metadata_props[:]
        for axis in each.type.tensor_type.shape.dim:
            if symbol and symbol in axis.dim_param:
                axis.dim_param = axis.dim_param.replace(symbol, "batch")
    opsets = [each for each in model.opset_import if each.domain != _MARKS]
    return nodes.onnx.ModelProto(
        ir_version=model.ir_version, opset_import=opsets, graph=bare, functions=model.functions
    )


def _read_by(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _check(content: bytes, inputs: Inputs, outputs: tuple[Tensor, ...]) -> tuple[str, bool]:
    """The graph as it is written must do. What the runtime's own optimizations make of it is only told."""
    runtime = from_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    ours = [(x.float() if x.is_floating_point() else x).numpy() for x in outputs]

    def run(level: Any) -> list[np.ndarray]:
        options = runtime.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = level, 4
        options.intra_op_num_threads = torch.get_num_threads()
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        return session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})

    try:
        as_written = run(runtime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    except Exception as error:  # its classes share no base
        raise SettingError(f"onnxruntime cannot run the export, so nothing was written: {error}") from None
    for own, theirs in zip(ours, as_written, strict=True):
        check_closeness(own, theirs, f"onnxruntime {agreement(own, theirs)}")
    check = f"onnxruntime {agreement(ours[0], as_written[0])}"
    is_exact = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(ours, as_written, strict=True))
    try:
        optimized = run(runtime.GraphOptimizationLevel.ORT_ENABLE_ALL)[0]
    except Exception as error:
        return f"{check}\nIts graph optimizations fail on this file, so switch them off: {error}", is_exact
    if np.array_equal(optimized, as_written[0], equal_nan=True):
        return check, is_exact
    return f"{check}\nWith its graph optimizations, which are on by default, it {agreement(ours[0], optimized)}", False


def _contents(survey: Survey, size: int) -> str:
    counts = Counter(type(each) for each in survey.replacements.values())
    return (
        f"{counts[Integers]} parameters are integers under DequantizeLinear, and {counts[Activation]} activations go "
        f"through QuantizeLinear. The file takes {size:,} bytes."
    )


def _notes(model: nn.Module, survey: Survey, dtype: torch.dtype) -> list[str]:
    found = {
        "These are stored as the floats that their codec gives": [
            address_of(site) for site, own in survey.replacements.items() if isinstance(own, Floats)
        ],
        "QuantizeLinear cannot code these, so plain operators do": list(map(address_of, survey.traced)),
        "These stay in float, as in the model": list(coverage(model).float_parameters),
    }
    notes = [f"{what}: {listed(names)}." for what, names in found.items() if names]
    if dtype is not torch.float32:
        notes.append(f"The file computes in float32, and the model in {str(dtype).removeprefix('torch.')}.")
    return notes
