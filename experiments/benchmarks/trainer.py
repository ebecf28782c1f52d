"""The trainer beside a bare PyTorch loop, and what a long sweep leaves behind in its process."""

import contextlib
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

import qgrad
from experiments.benchmarks.processes import in_fresh_process, resident_bytes
from experiments.benchmarks.timing import Candidates, compare, print_table
from qgrad.tasks import Data
from qgrad.tasks.models.classifiers import cnn, mlp
from qgrad.training.learner import Phase
from qgrad.training.settings import TrainerSettings
from qgrad.training.trainer import Trainer

BATCH, STEPS, JOBS = 64, 50, 100
CASES = {
    "MLP": (mlp, (1, 28, 28), None),
    "CNN": (cnn, (1, 28, 28), None),
    "8x8 CNN in q4.12": (cnn, (1, 8, 8), "q4.12"),
}


def _bare_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, data: Data) -> None:
    inputs, labels = data.train.tensors
    model.train()
    for indices in torch.randperm(len(labels)).split(BATCH):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs[indices]), labels[indices])
        loss.backward()
        optimizer.step()
        loss.item()
    model.eval()
    with torch.no_grad():
        for inputs, labels in zip(*(tensor.split(BATCH) for tensor in data.val.tensors), strict=True):
            logits = model(inputs)
            nn.functional.cross_entropy(logits, labels).item()
            (logits.argmax(1) == labels).sum().item()


def _trainer_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, measure_every: int) -> None:
    settings = TrainerSettings(epochs=1, batch_size=BATCH, measure_every=measure_every, device="cpu")
    with contextlib.redirect_stderr(io.StringIO()):
        Trainer(data, settings, seed=0).fit(Phase(model, optimizer))


def _candidates(make_model: Callable[..., nn.Module], shape: tuple[int, ...], codec: str | None) -> Candidates:
    def split(batches: int) -> TensorDataset:
        return TensorDataset(torch.randn(batches * BATCH, *shape), torch.randint(10, (batches * BATCH,)))

    # All share one model, so that none gains from where its weights lie in memory.
    model = make_model(shape, 10)
    data = Data(train=split(STEPS), val=split(STEPS // 10), test=split(1), num_classes=10)
    if codec is not None:
        qgrad.quantize_model(model, qgrad.Rule(weight=codec, bias=codec, output=qgrad.Quantizer(codec, f"{codec}:sr")))
    parts = model, torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), data
    return {
        "bare loop": partial(_bare_epoch, *parts),
        "trainer": partial(_trainer_epoch, *parts, measure_every=0),
        "trainer, measuring every 50th step": partial(_trainer_epoch, *parts, measure_every=50),
    }


def sweep_usage(logger: str) -> list[tuple[int, int]]:
    """The resident bytes and the open files at the start of each job of one sweep."""
    from qgrad.cli import main

    usage = []

    @qgrad.register("method", "watched")
    def watched(session: qgrad.training.Session) -> None:
        usage.append((resident_bytes(), len(os.listdir("/proc/self/fd"))))
        session.quantize()
        session.fit()

    overrides = ["experiment=quickstart", "method=watched", "trainer.epochs=1", f"logger={logger}"]
    with tempfile.TemporaryDirectory() as folder:
        if main(["-m", *overrides, f"seed=range({JOBS})", f"hydra.sweep.dir={folder}"]):
            raise RuntimeError("The sweep failed.")
    return usage


def run(threads: Sequence[int]) -> None:
    """Print the tables."""
    cases = {name: partial(_candidates, *case) for name, case in CASES.items()}
    compare(f"Epoch of {STEPS} steps", cases, threads, rounds=31)
    usage = {
        logger: in_fresh_process(sweep_usage, logger, environment={"WANDB_MODE": "offline"})
        for logger in ("none", "wandb")
    }
    columns: dict[str, dict[str, str]] = {}
    for job, logger in itertools.product((10, JOBS // 2, JOBS), usage):
        size, files = usage[logger][job - 1]
        columns.setdefault(f"job {job}", {})[f"`logger={logger}`"] = f"{size / 1e6:.0f} MB, {files} files"
    print_table("Sweep", columns)
