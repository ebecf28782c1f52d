"""Plans, trains and plots the study. Run it again to go on: no run is repeated."""

import argparse
import re
import sys
from pathlib import Path

import pandas as pd

from experiments.planned_bits.results import figure_of, table_of
from qgrad.analysis import load_runs
from qgrad.cli import main as qgrad

TASK = ("data=fashion_mnist", "scheduler=cosine", "trainer.epochs=1", "trainer.measure_every=0", "trainer.threads=1")
PLANS = {"bits8": ("--bits", "8"), "within": ("--within", "0.5")}
SEEDS = (10, 11, 12)  # the plans have seen 0, 1 and 2
WIDTHS = (8, 10, 12, 14, 16)
EVERYWHERE = ("policy.default.weight=null", "policy.default.bias=null", "updates=follow", "buffers=follow")


def _run(*arguments: str) -> None:
    if status := qgrad(arguments):
        sys.exit(status)


def _trained(folder: Path, settings: list[str], seeds: list[int], **columns: object) -> pd.DataFrame:
    for seed in seeds:
        _run(*settings, f"seed={seed}", f"hydra.run.dir={folder / str(seed)}")
    return load_runs(folder)[["seed", "status", "val/accuracy", "test/accuracy"]].assign(**columns)


def results_of(model: str, options: argparse.Namespace) -> pd.DataFrame:
    """A row for each run of one model."""
    task, runs = [f"model={model}", "logger=none", *TASK, *options.overrides], options.runs / model
    frames = []
    for name, goal in PLANS.items():
        file = options.runs / "conf" / "experiment" / f"{model}_{name}.yaml"
        _run("plan", *task, *goal, "-o", str(file), "--runs-dir", str(runs / "planning"))
        bits = float(re.findall(r"^# (\S+) bits a value", file.read_text(encoding="utf-8"), re.MULTILINE)[0])
        settings = ["--config-dir", str(file.parent.parent), f"experiment={file.stem}"]
        frames.append(_trained(runs / name, settings, options.seeds, case=" ".join(goal), bits=bits))
    frames.append(_trained(runs / "float", [*task, "quantizer=none"], options.seeds, case="float32", bits=32))
    for bits in options.widths:
        name = f"q4.{bits - 4}:sr"
        settings = [*task, *EVERYWHERE, f"quantizer.forward={name}", f"quantizer.backward={name}"]
        frames.append(_trained(runs / f"single{bits}", settings, options.seeds, case=name, bits=bits))
    return pd.concat(frames).assign(model=model)


def main(arguments: list[str]) -> None:
    """Read the command line and run."""
    parser = argparse.ArgumentParser("python -m experiments.planned_bits", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run, such as data.root=DIR")
    parser.add_argument("--models", nargs="+", default=["cnn", "mlp"])
    parser.add_argument("--widths", nargs="+", type=int, default=list(WIDTHS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(SEEDS))
    parser.add_argument("--runs", type=Path, default=Path("multirun/planned_bits"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="by default the study's folder")
    options = parser.parse_args(arguments)
    frame = pd.concat([results_of(model, options) for model in options.models])
    options.out.mkdir(parents=True, exist_ok=True)
    columns = ["model", "case", "bits", "seed", "status", "val/accuracy", "test/accuracy"]
    frame[columns].to_csv(options.out / "results.csv", index=False, float_format="%.6g")
    figure_of(frame).savefig(options.out / "plot.png", dpi=110)
    print(table_of(frame))


if __name__ == "__main__":
    main(sys.argv[1:])
