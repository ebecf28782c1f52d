"""An AdamW step with packed state, beside torch's own, bitsandbytes and torchao."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import resources

import torch
import torchvision
import yaml

import qgrad
from experiments.benchmarks.peers import peer
from experiments.benchmarks.processes import in_fresh_process, peak_growth
from experiments.benchmarks.timing import compare_apart, print_table

PRESETS = ("8bit", "4bit")
Shapes = Sequence[Sequence[int]]
LARGE = [(1024, 1024)] * 8


def _parameters(shapes: Shapes) -> list[torch.nn.Parameter]:
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _adamw(parameters: list[torch.nn.Parameter], preset: str | None, fused: bool) -> torch.optim.Optimizer:
    if preset is None:
        return torch.optim.AdamW(parameters, fused=fused or None)
    buffers = yaml.safe_load(resources.files("qgrad.conf").joinpath(f"buffers/{preset}.yaml").read_text())
    return qgrad.quantize_optimizer(torch.optim.AdamW(parameters), buffers=buffers, packed=True, fused=fused)


def _label(preset: str | None, fused: bool) -> str:
    return (f"qgrad `{preset}`" if preset else "`AdamW`") + ", fused" * fused


_OURS = [(None, False), (None, True), *((preset, fused) for fused in (True, False) for preset in PRESETS)]


def _step(make: Callable, shapes: Shapes) -> Callable[[], object]:
    return make(_parameters(shapes)).step


def memory(preset: str | None, fused: bool) -> tuple[int, int]:
    """The state's bytes, and the growth of the peak over the first three steps."""
    _adamw(_parameters([(256, 256)]), preset, fused).step()  # loads what a first step loads
    optimizer = _adamw(_parameters(LARGE), preset, fused)
    growth = peak_growth(lambda: [optimizer.step() for _ in range(3)])
    return sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values()), growth


def run(threads: Sequence[int]) -> None:
    """Print the tables."""
    with torch.device("meta"):
        resnet = [parameter.shape for parameter in torchvision.models.resnet50().parameters()]
    shapes = {"8 x 2^20": LARGE, "300 x 256": [(256,)] * 300, "resnet50": resnet}
    ours = {_label(*each): partial(_adamw, preset=each[0], fused=each[1]) for each in _OURS}
    peers: dict[str, Callable] = {"`AdamW`": torch.optim.AdamW}
    if bitsandbytes := peer("bitsandbytes"):
        peers["bitsandbytes `AdamW8bit`"] = bitsandbytes.optim.AdamW8bit
    if torchao := peer("torchao.optim"):
        peers["torchao `AdamW8bit`"] = torchao.AdamW8bit
    cases = {case: {row: partial(_step, make, each) for row, make in ours.items()} for case, each in shapes.items()}
    compare_apart("AdamW step", cases, threads, rounds=11)
    compare_apart("Peers", {"8 x 2^20": {row: partial(_step, make, LARGE) for row, make in peers.items()}}, threads, 3)
    found = {_label(*each): in_fresh_process(memory, *each, environment={}) for each in _OURS}
    columns = {
        "state, bytes a parameter": {name: f"{held / 2**23:.3f}" for name, (held, _) in found.items()},
        "peak": {name: f"{peak / 1e6:.1f} MB" for name, (_, peak) in found.items()},
        "peak over the state": {name: f"{peak / held:.2f}x" for name, (held, peak) in found.items()},
    }
    print_table("AdamW memory, 8 x 2^20", columns)
