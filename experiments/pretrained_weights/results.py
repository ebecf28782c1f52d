"""The study's table, results.csv and plot.png."""

from pathlib import Path

import pandas
from matplotlib.figure import Figure

from experiments.studies.tables import cell, put_table

FLOAT = "fp32"
CASES = ("nearest", "mse", "GPTQ", "nearest, fine-tuned", "GPTQ, fine-tuned")


def added_losses(found: pandas.DataFrame) -> pandas.DataFrame:
    """The coded runs, with what each adds to the loss of the float model that has had the same training."""
    in_float = found[found["format"] == FLOAT].set_index(["case", "seed"])["loss"]
    coded = found[found["format"] != FLOAT]
    pairs = zip(coded["case"], coded["seed"], strict=True)
    controls = [in_float[(CASES[3], seed) if case.endswith("tuned") else (CASES[0], 0)] for case, seed in pairs]
    return coded.assign(added=coded["loss"] - controls)


def table_of(found: pandas.DataFrame) -> str:
    """A Markdown row per case."""
    coded = added_losses(found)
    formats = list(coded["format"].unique())
    lines = [
        f"| case | float | {' | '.join(f'added by `{name}`' for name in formats)} |",
        f"|---|{'--:|' * (len(formats) + 1)}",
    ]
    for case in CASES:
        control = found[(found["format"] == FLOAT) & (found["case"] == CASES[3 * case.endswith("tuned")])]["loss"]
        own = [coded[(coded["case"] == case) & (coded["format"] == name)]["added"] for name in formats]
        lines.append(f"| {case} | {' | '.join(cell('loss', x.mean(), x.std()) for x in (control, *own))} |")
    return "\n".join(lines) + "\n"


def write_results(found: pandas.DataFrame, folder: Path) -> str:
    """Fill `folder`, and return the table."""
    folder.mkdir(parents=True, exist_ok=True)
    found = found.round(6)
    found.to_csv(folder / "results.csv", index=False)
    coded, figure = added_losses(found), Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, coded["format"].nunique(), sharey=True, squeeze=False)[0]
    for axes, (name, own) in zip(panels, coded.groupby("format", sort=False), strict=True):
        axes.barh(CASES, [own[own["case"] == case]["added"].mean() for case in CASES], color="lightsteelblue")
        axes.plot(own["added"], [CASES.index(case) for case in own["case"]], "o", color="black", markersize=3)
        axes.set(title=name, xlabel="test loss over float, in nats a token", ylim=(len(CASES) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(folder / "plot.png", dpi=110)
    put_table(text := table_of(found), folder / "README.md")
    return text
