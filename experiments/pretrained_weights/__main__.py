"""Runs nearest rounding, :mse, GPTQ and fine-tuning on a pretrained model. Further arguments are overrides."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas

from experiments.pretrained_weights.results import FLOAT, write_results
from qgrad.cli import main as qgrad

TASK = (
    *("model=hf_lm", "model.name=distilbert/distilgpt2", "data=text", "data.context=128", "policy=linear_only"),
    *("data.val_share=0.0003", "data.test_share=0.0036", "trainer.batch_size=2", "trainer.measure_every=0"),
    *("trainer.threads=1", "logger=none"),
)
RATE = 1e-4
TUNING = (
    *("optimizer=adamw", f"optimizer.lr={RATE}", "optimizer.weight_decay=0", "scheduler=wsd", "trainer.epochs=1"),
    *("scheduler.warmup_steps=3", "trainer.max_steps=30", "trainer.clip_norm=1", "trainer.keep=[]"),
    "+updates.groups.embeddings={types:[Embedding],frozen:true}",
)
GPTQ = ("method=gptq", "method.calibration_batches=16", "method.epochs=1", f"method.lr={RATE}")


def rows(
    formats: Sequence[str], seeds: Sequence[int], folder: Path, overrides: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """One for each test loss. A run that has finished is not repeated."""

    def run(name: str, codec: str, *more: str) -> dict[str, Any]:
        if not (summary := folder / name / "summary.json").exists() or "test/loss" not in summary.read_text():
            trains = "method=eval" not in more
            own = [each for each in overrides if trains or not each.startswith("trainer.max_steps")]
            if qgrad([*TASK, f"quantizer.forward={codec}", *more, *own, f"hydra.run.dir={summary.parent}"]):
                sys.exit(f"The run {name} has failed.")
        return json.loads(summary.read_text())

    for at, codec in enumerate([FLOAT, *formats]):
        yield {"format": codec, "case": "nearest", "seed": 0, "loss": run(f"{at}", codec, "method=eval")["test/loss"]}
        if codec != FLOAT:
            loss = run(f"{at}_mse", f"{codec}:mse", "method=eval")["test/loss"]
            yield {"format": codec, "case": "mse", "seed": 0, "loss": loss}
    for seed in seeds:
        for at, codec in enumerate([FLOAT, *formats]):
            loss = run(f"{at}_tuned_{seed}", codec, *TUNING, f"seed={seed}")["test/loss"]
            yield {"format": codec, "case": "nearest, fine-tuned", "seed": seed, "loss": loss}
            if codec != FLOAT:
                summary = run(f"{at}_gptq_{seed}", codec, *TUNING, *GPTQ, f"seed={seed}")
                yield {"format": codec, "case": "GPTQ", "seed": seed, "loss": summary["ptq/test/loss"]}
                yield {"format": codec, "case": "GPTQ, fine-tuned", "seed": seed, "loss": summary["test/loss"]}


def main(arguments: list[str]) -> None:
    """Read the command line and run."""
    parser = argparse.ArgumentParser("python -m experiments.pretrained_weights", description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["int4@64", "int3@64"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=Path, default=Path("multirun/pretrained_weights"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    options, overrides = parser.parse_known_args(arguments)
    found = pandas.DataFrame(rows(options.formats, options.seeds, options.runs, overrides))
    print(write_results(found, options.out))


if __name__ == "__main__":
    main(sys.argv[1:])
