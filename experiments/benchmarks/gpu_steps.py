"""Training steps on a GPU, over the same step under plain bf16 autocast, beside torchao's."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import qgrad
from experiments.benchmarks.gpu_timing import beside_target, ratios
from experiments.benchmarks.peers import peer
from experiments.benchmarks.timing import print_table
from qgrad.tasks.models.gpt import Block

RECIPES = ("fp8", "fp8_current", "fp8_rowwise", "fp8_blocks", "int8", "mxfp8", "nvfp4")
BLOCK_TARGETS = {"fp8": 0.70, "mxfp8": 1.10, "nvfp4": 1.20}
LLAMA_TARGETS = {"fp8": 0.90, "mxfp8": 1.15, "nvfp4": 1.25}
RESNET_TARGETS = {"FP8 roles": 1.5}
MOST_MILLISECONDS_WITH_GRAPHS = 2.0

Setup = Callable[[nn.Module], Any]


def _with_recipe(name: str, model: nn.Module) -> nn.Module:
    return qgrad.quantize_model(model, qgrad.Rule(types=nn.Linear, matmuls=name))


def _with_torchao(model: nn.Module) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    is_emulated = not next(model.parameters()).is_cuda or torch.cuda.get_device_capability() < (8, 9)
    return convert_to_float8_training(model, config=Float8LinearConfig(emulate=is_emulated))


def _setups(compiles: bool) -> dict[str, Setup]:
    """Each changes the model in place, and returns what is to be called."""
    setups: dict[str, Setup] = {"bf16": lambda model: model} | {name: partial(_with_recipe, name) for name in RECIPES}
    if peer("torchao"):
        setups["torchao FP8"] = _with_torchao
    for name in [name for name in ("bf16", "fp8", "torchao FP8") if compiles and name in setups]:
        setups[f"{name}, compiled"] = lambda model, setup=setups[name]: torch.compile(setup(model))
    return setups


def _compared(
    setups: Mapping[str, Setup], make_step: Callable[[Setup], Any], device: torch.device, targets: Mapping[str, float]
) -> dict[str, str]:
    """Each beside the first alone, since all of them would not fit the device's memory."""
    (first, plain), *others = setups.items()
    base, cells = make_step(plain), {}
    for name, setup in others:
        cells |= ratios({first: base, name: make_step(setup)}, device, targets, repeats=3)
    return cells


def blocks(device: torch.device, width: int, layers: int, tokens: tuple[int, int], compiles: bool) -> dict[str, str]:
    """Both passes through blocks of `model=gpt`."""
    with device:
        stock = nn.Sequential(*(Block(width, max(width // 128, 1), 0.0) for _ in range(layers)))
        x, gradient = torch.randn(*tokens, width, requires_grad=True), torch.randn(*tokens, width)

    def make_step(setup: Setup) -> Callable[[], None]:
        model = setup(copy.deepcopy(stock))

        def step() -> None:
            with torch.autocast(device.type, torch.bfloat16):
                y = model(x)
            torch.autograd.grad(y, (x, *model.parameters()), gradient)

        return step

    return _compared(_setups(compiles), make_step, device, BLOCK_TARGETS if layers == 1 else {})


def _training(model: nn.Module, optimizer: torch.optim.Optimizer, loss_of: Callable[[nn.Module], Tensor]) -> Any:
    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()

    return step


def _llama(device: torch.device, width: int, layers: int) -> Any:
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 256, 1)}
    with device:
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16 * width, **sizes, **heads))


def llama(device: torch.device, width: int, layers: int, tokens: tuple[int, int]) -> dict[str, str]:
    """A whole AdamW step. The head stays in bf16."""
    text = torch.randint(16 * width, tokens, device=device)

    def make_step(setup: Setup) -> Any:
        model = _llama(device, width, layers)
        setup(model.model.layers)
        return _training(model, torch.optim.AdamW(model.parameters()), lambda own: own(text, labels=text).loss)

    return _compared(_setups(compiles=False), make_step, device, LLAMA_TARGETS)


def resnet(device: torch.device, architecture: str, shape: tuple[int, ...]) -> dict[str, str]:
    """An SGD step. The roles are FP8 weights, inputs and gradients of the convolutions and the head."""
    import torchvision

    images, labels = torch.randn(shape, device=device), torch.randint(1000, shape[:1], device=device)
    products, values = (nn.Conv2d, nn.Linear), "e4m3@tensor"
    roles = qgrad.Rule(types=products, weight=values, input=values, output=qgrad.Quantizer(backward="e5m2@tensor"))
    rules = {"FP8 roles": roles, "mxfp8": qgrad.Rule(types=products, matmuls="mxfp8")}
    setups = {"bf16": lambda model: model} | {name: partial(_quantized, rule) for name, rule in rules.items()}

    def make_step(setup: Setup) -> Any:
        model = setup(torchvision.models.get_model(architecture).to(device))
        optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
        return _training(model, optimizer, lambda own: nn.functional.cross_entropy(own(images), labels))

    return _compared(setups, make_step, device, RESNET_TARGETS)


def _quantized(rule: qgrad.Rule, model: nn.Module) -> nn.Module:
    return qgrad.quantize_model(model, rule)


def generating(device: torch.device, width: int, layers: int, tokens: int) -> dict[str, str]:
    """Token by token, from a Llama in bfloat16."""
    plain, prompt = _llama(device, width, layers).bfloat16().requires_grad_(False).eval(), torch.ones(1, 16).long()
    packed = qgrad.pack_weights(_quantized(qgrad.Rule(part="block_matrices", weight="nf4"), copy.deepcopy(plain)))
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    models = {"bf16": plain, "packed nf4": packed}
    calls = {name: partial(model.generate, prompt.to(device), **options) for name, model in models.items()}
    return ratios(calls, device, {}, repeats=1)


def main_job(device: torch.device, steps: int) -> None:
    """The median step of `experiment=quickstart`, which waits for its loss."""
    from qgrad.cli import main
    from qgrad.training.learner import Learner

    cells, step = {}, Learner.step
    for name, target in (("false", None), ("true", MOST_MILLISECONDS_WITH_GRAPHS)):
        times: list[float] = []

        def timed(*args: Any, times: list[float] = times, **kwargs: Any) -> float:
            start, loss = time.perf_counter(), step(*args, **kwargs)
            times.append(time.perf_counter() - start)
            return loss

        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Learner, "step", timed):
            settings = f"trainer.cuda_graph={name}", f"trainer.device={device}", f"trainer.max_steps={steps}"
            main(["experiment=quickstart", "logger=none", f"hydra.run.dir={folder}", *settings])
        cells[f"cuda_graph={name}"] = beside_target(1e3 * statistics.median(times), " ms", target)
    print_table("The main job", {"step": cells})
