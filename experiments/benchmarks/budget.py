"""Formats for a trained CNN's weights under a budget: the plan, one format, and Model Optimizer's `auto_quantize`."""

import copy
import io
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import qgrad
from experiments.benchmarks.peers import peer
from experiments.benchmarks.timing import print_table
from qgrad import registry
from qgrad.planning import plan_budget
from qgrad.tasks.batches import load
from qgrad.tasks.models.classifiers import cnn

WIDTHS, BUDGETS, SEEDS = (2, 3, 4, 8), (2.5, 3.0, 3.5, 4.0), (0, 1, 2)
Examples = tuple[Tensor, Tensor]


def _trained(train: Examples, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model = cnn(train[0].shape[1:], 10, channels=(16, 32, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(8):
        for part in torch.randperm(len(train[1])).split(64):
            optimizer.zero_grad()
            cross_entropy(model(train[0][part]), train[1][part]).backward()
            optimizer.step()
    return model.eval()


@torch.no_grad()
def _loss(model: nn.Module, examples: Examples) -> float:
    return cross_entropy(model(examples[0]), examples[1]).item()


def _auto_quantized(mtq: ModuleType, model: nn.Module, budget: float, train: Examples) -> tuple[nn.Module, float]:
    """Its choice among the same widths, under its own integer format, and that choice's mean width."""
    formats = [
        {
            "quant_cfg": [
                {"quantizer_name": "*", "enable": False},
                {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": bits, "axis": None, "narrow_range": True}},
            ],
            "algorithm": "max",
        }
        for bits in WIDTHS
    ]
    batches = list(zip(train[0].split(64), train[1].split(64), strict=True))[:16]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        model, _ = mtq.auto_quantize(
            copy.deepcopy(model),
            constraints={"effective_bits": budget},
            quantization_formats=formats,
            data_loader=batches,
            forward_step=lambda model, batch: model(batch[0]),
            loss_func=lambda output, batch: cross_entropy(output, batch[1]),
            num_calib_steps=len(batches),
            num_score_steps=len(batches),
        )
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    widths = [layer.weight_quantizer.num_bits if layer.weight_quantizer.is_enabled else 32 for layer in layers]
    sizes = [layer.weight.numel() for layer in layers]
    return model, sum(bits * size for bits, size in zip(widths, sizes, strict=True)) / sum(sizes)


def run(threads: Sequence[int]) -> None:
    """Print the test loss on the digits, as the mean over the seeds, with the mean bits a weight."""
    torch.set_num_threads(threads[0])
    data, mtq = registry.build("data", "digits", {}), peer("modelopt.torch.quantization")
    train, val, test = (
        next(load(part, [torch.arange(len(part))], 0, 0, 0)) for part in (data.train, data.val, data.test)
    )
    models, first = [_trained(train, seed) for seed in SEEDS], (train[0][:1024], train[1][:1024])
    columns = {}
    for budget in BUDGETS:
        found: dict[str, list[tuple[float, float]]] = {}
        for model in models:
            # A hundredth of a bit more pays for the scales, which the peer does not count.
            formats = [f"int{bits}" for bits in WIDTHS]
            plan = plan_budget(model, budget + 0.01, formats, lambda m: _loss(m, first), lambda m: _loss(m, val))
            assert plan.uniform is not None
            single = qgrad.Rule(types=["Conv2d", "Linear"], weight=plan.uniform[0])
            candidates = {
                "float32": (model, 32.0),
                "the best single format": (
                    qgrad.quantize_model(copy.deepcopy(model), single),
                    plan.uniform[0].bits_per_value,
                ),
                "`plan_budget`": (plan.apply(copy.deepcopy(model)), plan.bits_per_weight),
            }
            if mtq is not None:
                candidates["`auto_quantize`"] = _auto_quantized(mtq, model, budget, train)
            for name, (candidate, bits) in candidates.items():
                found.setdefault(name, []).append((_loss(candidate, test), bits))
        means = {name: torch.tensor(rows, dtype=torch.float64).mean(0) for name, rows in found.items()}
        columns[f"{budget:g} bits"] = {name: f"{loss:.3f} at {bits:.2f}" for name, (loss, bits) in means.items()}
    print_table("Test loss at bits a weight", columns)
