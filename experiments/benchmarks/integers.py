"""Whole training steps with exact integer products and the fused optimizer, against float32 and bfloat16."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn import functional

import qgrad
from experiments.benchmarks.counting import SHAPE, sgd, training_step
from experiments.benchmarks.timing import compare_apart
from qgrad import Policy, Quantizer, Rule
from qgrad.tasks.models.classifiers import cnn, mlp
from qgrad.tasks.models.gpt import GPT

Step = Callable[[], None]
DIGITS = (1, 8, 8)


def _strided() -> nn.Module:
    """A CNN whose time is in its convolutions: it has neither BatchNorm nor pooling."""
    widths = [(1, 32, 1), (32, 64, 2), (64, 128, 1), (128, 128, 2)]
    layers = [layer for a, b, step in widths for layer in (nn.Conv2d(a, b, 3, step, 1), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 7 * 7, 10))


_WIDE_MLP = partial(mlp, SHAPE, 10, hidden=(1000, 1000))
LARGE = {
    "MLP, 128": (_WIDE_MLP, (128, *SHAPE)),
    "MLP, 512": (_WIDE_MLP, (512, *SHAPE)),
    "strided CNN": (_strided, (128, *SHAPE)),
    "`cnn`": (partial(cnn, SHAPE, 10), (128, *SHAPE)),
}
SINGLE = {
    "MLP": (_WIDE_MLP, (1, *SHAPE)),
    "`mlp`, 8x8": (partial(mlp, DIGITS, 10), (1, *DIGITS)),
    "`cnn`, 8x8": (partial(cnn, DIGITS, 10), (1, *DIGITS)),
}
# The formats of activations, of gradients and momentum, and of weights.
FORMATS = {"8 bits": ("q4.4", "q-3.11:sr", "q0.8:sr"), "q4.12": ("q4.12", "q4.12:sr", "q4.12:sr")}


def in_fixed_point(make: Callable[[], nn.Module], shape: Sequence[int], formats: Sequence[str], carrier: str) -> Step:
    """A step in one of the `FORMATS`, with the fused optimizer."""
    forward, backward, weights = formats
    default = Rule(output=Quantizer(forward, backward), carrier=carrier)
    model = qgrad.quantize_model(make(), Policy({"first": Rule(index=0, inherit=True, input=forward)}, default=default))
    optimizer = qgrad.quantize_optimizer(sgd(model), weights=weights, grads=backward, buffers=backward, fused=True)
    return training_step(model, optimizer, shape)


def _under_scales(make: Callable[[], nn.Module], shape: Sequence[int]) -> Step:
    """A step with the sites of `quantizer=int8`, and torch's own optimizer."""
    model = qgrad.quantize_model(make(), Rule(weight="int8", bias="int8", output=Quantizer("int8", "int8:sr")))
    return training_step(model, sgd(model), shape)


def _in_float(make: Callable[[], nn.Module], shape: Sequence[int]) -> Step:
    return training_step(model := make(), sgd(model), shape)


def _under(context: Callable[[], AbstractContextManager[object]], build: Callable[[], Step]) -> Step:
    step = build()

    def take() -> None:
        with context():
            step()

    return take


def _on_onednn() -> AbstractContextManager[object]:
    """The switch under which torch hands float32 matmuls to oneDNN. That keeps to float32 unless there is AMX."""
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # each candidate has a process of its own
    return nullcontext()


def _floats(build: Callable[[], Step]) -> dict[str, Callable[[], Step]]:
    return {
        "float32": build,
        "float32 on oneDNN": partial(_under, _on_onednn, build),
        "bf16 autocast": partial(_under, partial(torch.autocast, "cpu", torch.bfloat16), build),
    }


def _rows(make: Callable[[], nn.Module], shape: Sequence[int]) -> dict[str, Callable[[], Step]]:
    rows = _floats(partial(_in_float, make, shape))
    rows |= {name: partial(in_fixed_point, make, shape, formats, "auto") for name, formats in FORMATS.items()}
    rows['8 bits, `carrier="float32"`'] = partial(in_fixed_point, make, shape, FORMATS["8 bits"], "float32")
    return rows | {"`quantizer=int8`, torch's SGD": partial(_under_scales, make, shape)}


def _gpt(recipe: str | None) -> Step:
    model, tokens = GPT(256, 256, 128, 2, 512, 8, 0.0), torch.randint(256, (8, 129))
    if recipe is not None:
        qgrad.quantize_model(model, Rule(part="block_matrices", matmuls=recipe))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    return step


def run(threads: Sequence[int]) -> None:
    """Print the tables."""
    compare_apart("Step", {name: _rows(*case) for name, case in LARGE.items()}, threads, rounds=11)
    compare_apart("Batch 1", {name: _rows(*case) for name, case in SINGLE.items()}, [1], rounds=101)
    rows = _floats(partial(_gpt, None)) | {f"`{name}`": partial(_gpt, name) for name in ("int8", "mxfp8", "fp8")}
    compare_apart("GPT of width 512", {"": rows}, threads, rounds=3)
