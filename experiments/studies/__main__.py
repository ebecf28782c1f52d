"""Writes a study's results.csv and plot.png, and the table in its README.md, from the runs of its sweep."""

import argparse
import sys
from pathlib import Path

from experiments.studies.catalogue import STUDIES
from experiments.studies.plots import CASE, Runs
from experiments.studies.tables import cell, put_table
from qgrad.analysis import aggregate, load_runs
from qgrad.errors import SettingError


def table(runs: Runs) -> str:
    """A Markdown row per case."""
    cases = aggregate(runs.frame, by=CASE, figures=list(runs.columns)).set_index(CASE)
    lines = [f"| case | finished | {' | '.join(runs.columns.values())} |", f"|---|{'--:|' * (len(runs.columns) + 1)}"]
    for case, row in cases.loc[runs.frame[CASE].unique()].iterrows():
        cells = [cell(key, row[key], row[f"{key}_std"]) for key in runs.columns]
        lines.append(f"| {case} | {row['finished']} of {row['runs']} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def write_results(name: str, source: str, folder: Path) -> str:
    """Fill `folder`, and return the table."""
    study, frame = STUDIES[name], load_runs(source)
    if CASE not in frame or not frame["name"].str.contains(rf"experiment={name}\b").all():
        raise SettingError(f"Not every run in {source} is one of experiment={name}.")
    if len(unfinished := frame[~frame["status"].isin(["finished", "diverged"])]):
        raise SettingError(f"{unfinished['location'].iloc[0]} has not ended. Run the sweep again to finish it.")
    runs = Runs(frame.reindex(columns=frame.columns.union(list(study.columns), sort=False)), study.columns)
    text, figure = table(runs), study.plot(runs)
    folder.mkdir(parents=True, exist_ok=True)
    runs.frame[[CASE, "seed", "status", *study.columns]].to_csv(
        folder / "results.csv", index=False, float_format="%.6g"
    )
    figure.suptitle(study.title)
    figure.savefig(folder / "plot.png", dpi=110)
    put_table(text, folder / "README.md")
    return text


def main(arguments: list[str]) -> None:
    """Read the command line and run."""
    parser = argparse.ArgumentParser("python -m experiments.studies", description=__doc__)
    parser.add_argument("name", choices=STUDIES)
    parser.add_argument("runs", help="the sweep's folder, or wandb:ENTITY/PROJECT")
    parser.add_argument("--out", type=Path, help="by default the study's folder")
    options = parser.parse_args(arguments)
    try:
        print(write_results(options.name, options.runs, options.out or Path(__file__).parent.parent / options.name))
    except SettingError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
