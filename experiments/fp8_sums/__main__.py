"""Measures the error of FP8 sums on tensor cores as their length grows, and writes the table and the plot."""

import argparse
import sys
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

import qgrad

DEPTHS = tuple(4**power for power in range(3, 10))
SIDE, SEEDS = 64, (0, 1, 2)
DATA = {
    "both normal": lambda a, b: (a, b),
    "ReLU and shifted": lambda a, b: (a.relu(), b + 0.1),
    "both positive": lambda a, b: (a.abs(), b.abs()),
}
SUMS = {"h100:fast": torch.float8_e4m3fn, "ada:fast": torch.float8_e4m3fn, "h100": torch.float8_e4m3fn}
SUMS |= {"h100, in bf16": torch.bfloat16}
ROUNDING = "rounding to e4m3"


def errors(a: Tensor, b: Tensor) -> dict[str, float]:
    """In norm, over that of the exact product of the rounded operands."""
    left, right = ((x * (448 / x.abs().max())).to(torch.float8_e4m3fn) for x in (a, b))
    exact = left.double() @ right.double()
    products = {
        name: qgrad.matmul(left.to(dtype), right.to(dtype), name.partition(",")[0]) for name, dtype in SUMS.items()
    }
    products[ROUNDING] = a.double() @ b.double() * (448**2 / (a.abs().max() * b.abs().max()))
    return {name: float(torch.dist(product.double(), exact) / exact.norm()) for name, product in products.items()}


def measure(depths: list[int]) -> pd.DataFrame:
    """A row for each kind of data, length and seed."""
    rows = []
    for depth in depths:
        for seed in SEEDS:
            a, b = torch.randn(2, SIDE, depth, generator=torch.Generator().manual_seed(seed))
            rows += [{"data": data, "K": depth, "seed": seed} | errors(*DATA[data](a, b.T)) for data in DATA]
    return pd.DataFrame(rows)


def _means(frame: pd.DataFrame, data: str) -> pd.DataFrame:
    return 100 * frame[frame["data"] == data].groupby("K")[[*SUMS, ROUNDING]].mean()


def table_of(frame: pd.DataFrame) -> str:
    """A Markdown row for each kind of data and every other length."""
    lines = [f"| operands | K | {' | '.join([*SUMS, ROUNDING])} |", "|---|" + "--:|" * (len(SUMS) + 2)]
    for data in DATA:
        for depth, row in _means(frame, data)[::2].iterrows():
            lines.append(f"| {data} | {depth:,} | {' | '.join(f'{error:.4f}%' for error in row)} |")
    return "\n".join(lines)


def figure_of(frame: pd.DataFrame) -> Figure:
    """The error against the length, for each kind of data."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for data, axes in zip(DATA, figure.subplots(1, len(DATA), sharey=True), strict=True):
        for name, means in _means(frame, data).items():
            axes.loglog(means[means > 0], "k--" if name == ROUNDING else "o-", label=name)
        axes.set(title=data, xlabel="K, the terms of a sum")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("error in %")
    figure.legend(*axes.get_legend_handles_labels(), frameon=False, loc="outside right center")
    return figure


def main(arguments: list[str]) -> None:
    """Read the command line and run."""
    parser = argparse.ArgumentParser("python -m experiments.fp8_sums", description=__doc__)
    parser.add_argument("--depths", nargs="+", type=int, default=list(DEPTHS))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="by default the study's folder")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    measure(options.depths).to_csv(options.out / "results.csv", index=False, float_format="%.6g")
    frame = pd.read_csv(options.out / "results.csv")
    figure_of(frame).savefig(options.out / "plot.png", dpi=110)
    print(table_of(frame))


if __name__ == "__main__":
    main(sys.argv[1:])
