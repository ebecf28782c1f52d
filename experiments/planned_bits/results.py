"""The study's table and plot."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

SCORE = "test/accuracy"


def _by_case(runs: pd.DataFrame) -> pd.DataFrame:
    scores = runs.assign(score=100 * runs[SCORE]).groupby(["case", "bits"], sort=False)["score"]
    return scores.agg(["mean", "std", "min", "max"]).reset_index("bits")


def table_of(frame: pd.DataFrame) -> str:
    """A Markdown row for each model and case."""
    lines = ["| model | case | bits a value | test accuracy | against float32 |", "|---|---|--:|--:|--:|"]
    for model, runs in frame.groupby("model", sort=False):
        cases = _by_case(runs)
        for case, row in cases.sort_values("bits", ascending=False).iterrows():
            score, change = f"{row['mean']:.2f} ± {row['std']:.2f}%", row["mean"] - cases.loc["float32", "mean"]
            lines.append(f"| {model} | `{case}` | {row['bits']:g} | {score} | {change:+.2f} |")
    return "\n".join(lines)


def figure_of(frame: pd.DataFrame) -> Figure:
    """Accuracy against bits. For each model, the whole range above and the last few points below."""
    models = list(frame["model"].unique())
    figure = Figure(figsize=(4.6 * len(models), 5.6), layout="constrained")
    grid = figure.subplots(2, len(models), sharex=True, squeeze=False)
    for model, (whole, close) in zip(models, grid.T, strict=True):
        cases = _by_case(frame[frame["model"] == model])
        exact = cases.loc["float32", "mean"]
        for axes in (whole, close):
            _draw(axes, cases, exact)
        whole.set(title=model, ylim=(0, 100))
        close.set(ylim=(exact - 2.5, exact + 0.8), xlabel="bits a value")
    grid[0, 0].legend(frameon=False, loc="lower right", fontsize="small")
    figure.supylabel("test accuracy in %, with the range of the seeds", fontsize="medium")
    figure.suptitle("All of training in fixed point, on Fashion-MNIST")
    return figure


def _draw(axes: Axes, cases: pd.DataFrame, exact: float) -> None:
    axes.axhline(exact, color="black", linestyle="--", linewidth=1, label="float32")
    axes.axhspan(exact - 0.5, exact, color="black", alpha=0.08, linewidth=0, label="within 0.5")
    series = {"one format": (cases[cases.index.str.startswith("q")], "o-")}
    series |= {f"plan {case}": (cases.loc[[case]], "D") for case in cases.index if case.startswith("--")}
    for label, (rows, style) in series.items():
        spread = [rows["mean"] - rows["min"], rows["max"] - rows["mean"]]
        axes.errorbar(rows["bits"], rows["mean"], [side.clip(lower=0) for side in spread], fmt=style, label=label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
