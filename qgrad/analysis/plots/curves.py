"""Learning curves."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from qgrad.analysis.columns import Names, check_columns, listed, main_score, one_row_a_run
from qgrad.analysis.configs import Config, in_numerical_order, show, split
from qgrad.analysis.plots.drawing import add_legend, is_share, legend_label, look, stretch_accuracy, style, use_log
from qgrad.errors import SettingError, choices

_PANELS_A_ROW = 3
Baseline = str | Mapping[str, Any]


def plot_curves(
    history: pd.DataFrame,
    y: Names | None = None,
    x: str = "step",
    by: Names | None = None,
    over: Names = "seed",
    ax: Axes | None = None,
    baseline: Baseline | None = None,
) -> Figure:
    """A line per config: the mean of its finished runs, in a band from the lowest to the highest of them.

    A run that did not finish is dashed and alone, and ends in a cross if it diverged.

    Args:
        history: From `load_history`.
        y: A panel for each of these; by default the training loss and the validation score.
        x: step, epoch (each epoch's last value), or any figure that rises.
        by, over: As for `aggregate`.
        ax: Draw one `y` here, not in a new figure.
        baseline: Draw the others as their difference from this config: its label, or some of its settings. Each run
            is set against the baseline's run with its seed, or else against their mean, where both have a value.
    """
    configs = split(one_row_a_run(history, "load_history", "step"), by, over)
    return draw_curves(history, configs, y, x, ax, None if baseline is None else find_baseline(configs, baseline))


def find_baseline(configs: list[Config], wanted: Baseline) -> Config:
    """The one config that has this label, this override among those of its label, or these settings."""
    if isinstance(wanted, Mapping):
        check_columns("baseline", wanted, [*configs[0].everyone, *configs[0].settings])
        found = [config for config in configs if all(_has(config, key, value) for key, value in wanted.items())]
    else:
        found = [config for config in configs if config.label == wanted]
        found = found or [config for config in configs if wanted in config.label.split()]
    if len(found) != 1:
        labels = [config.label for config in found or configs]
        raise SettingError(
            f"baseline={wanted} fits {len(found)} configs, and must fit one. {choices(str(wanted), labels)}"
        )
    if "finished" not in found[0].endings:
        raise SettingError(f"baseline: No run of {found[0].label} has finished.")
    return found[0]


def _has(config: Config, key: str, value: Any) -> bool:
    own = show(config.settings[key] if key in config.settings else config.column(key)[0])
    return own == show(tuple(value) if isinstance(value, list) else value) or (value is None and own == "-")


def draw_curves(
    history: pd.DataFrame,
    configs: list[Config],
    y: Names | None = None,
    x: str = "step",
    ax: Axes | None = None,
    baseline: Config | None = None,
) -> Figure:
    """The plot of `plot_curves`, for these `configs`."""
    defaults = [key for key in ("train/loss", main_score(history)) if key in history]
    keys = listed(y) if y is not None else defaults if ax is None else defaults[-1:]
    if not keys or (ax is not None and len(keys) > 1):
        raise SettingError("y must name one figure, or, without `ax`, several.")
    for argument, names in (("y", keys), ("x", [x])):
        check_columns(argument, names, history.select_dtypes("number"))
    configs = [config for config in in_numerical_order(configs) if config is not baseline]
    if not configs:
        raise SettingError("There is no config beside the baseline to draw.")
    figure, panels = (ax.get_figure(root=True), [ax]) if ax is not None else _panels(len(keys))
    assert figure is not None
    by_run = dict(iter(history[list(dict.fromkeys(["location", x, *keys]))].groupby("location")))
    for panel, key in zip(panels, keys, strict=True):
        _draw_panel(panel, configs, by_run, x, key, baseline)
    entries = [(_key(number, config), legend_label(config)) for number, config in enumerate(configs)]
    if baseline is not None:
        entries.insert(0, (Line2D([], [], color="black", linewidth=1), f"baseline: {baseline.label}"))
    if any("diverged" in config.endings for config in configs):
        cross = Line2D([], [], color="black", marker="X", linestyle="--", linewidth=1)
        entries.append((cross, "a diverged run, to its last finite value"))
    add_legend(figure, ax, entries)
    return figure


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    rows, columns = -(-count // _PANELS_A_ROW), min(count, _PANELS_A_ROW)
    figure = plt.figure(figsize=(max(7.5, min(12, 5 * columns)), 3.6 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, 1)]
    return figure, panels + [figure.add_subplot(rows, columns, at + 1, sharex=panels[0]) for at in range(1, count)]


def _line(number: int, points: int = 1) -> dict[str, Any]:
    colour, marker = look(number)
    return {"color": colour, "marker": marker, "markersize": 4, "markevery": max(1, points // 8)}


def _key(number: int, config: Config) -> Line2D:
    if "finished" in config.endings:
        return Line2D([], [], **_line(number))
    return Line2D([], [], color=look(number)[0], linestyle="--", linewidth=1)


def _curves_of(config: Config, by_run: dict[str, pd.DataFrame], x: str, y: str) -> list[tuple[Any, str, pd.Series]]:
    """The seed, the status and the curve of each run that has a history."""
    seeds = config.column("seed") if "seed" in config.everyone else [None] * len(config.rows)
    runs = zip(seeds, config.column("status"), config.column("location"), strict=True)
    return [(seed, status, by_run[at].groupby(x)[y].last().dropna()) for seed, status, at in runs if at in by_run]


def _references(baseline: Config, by_run: dict[str, pd.DataFrame], x: str, y: str) -> dict[Any, pd.Series]:
    """The mean of the baseline's finished runs for each seed, and under None for all."""
    runs = [(seed, curve) for seed, status, curve in _curves_of(baseline, by_run, x, y) if status == "finished"]
    groups = {seed: [curve for own, curve in runs if seed in (own, None)] for seed in (*dict(runs), None)}
    if not any(len(curve) for _, curve in runs):
        raise SettingError(f"baseline: {baseline.label} has no {y}.")
    return {seed: pd.concat(curves, axis=1).dropna().mean(axis=1) for seed, curves in groups.items()}


def _draw_panel(
    panel: Axes, configs: list[Config], by_run: dict[str, pd.DataFrame], x: str, y: str, baseline: Config | None
) -> None:
    references = None if baseline is None else _references(baseline, by_run, x, y)
    sound: list[float] = []  # the values of runs that did not diverge
    wild: list[float] = []
    crosses = []
    for number, config in enumerate(configs):
        finished, colour = [], look(number)[0]
        for seed, status, curve in _curves_of(config, by_run, x, y):
            if references is not None:
                curve = (curve - references.get(seed, references[None])).dropna()
            (wild if status == "diverged" else sound).extend(curve)
            if status == "finished":
                finished.append(curve)
            elif len(curve):
                panel.plot(curve.index, curve, "--", color=colour, linewidth=1, marker="." if len(curve) < 3 else "")
                if status == "diverged":
                    crosses.append((curve.index[-1], curve.iloc[-1], colour))
        if finished:
            table = pd.concat(finished, axis=1).dropna().sort_index()  # a mean over fewer runs would jump
            panel.plot(table.index, table.mean(axis=1), **_line(number, len(table)))
            panel.fill_between(table.index, table.min(axis=1), table.max(axis=1), color=colour, alpha=0.15, linewidth=0)
    style(panel, x, y)
    if x in ("step", "epoch"):
        panel.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ceiling = _scale(panel, y, sound, wild) if baseline is None else np.inf
    if baseline is not None:
        _scale_differences(panel, y, sound + wild)
    for at, value, colour in crosses:
        panel.plot(at, min(value, ceiling), "X", color=colour, markersize=9, markeredgecolor="white", clip_on=False)
    if not sound and not wild:
        note = "no finite value was logged" if baseline is None else f"no {x} is shared with the baseline"
        panel.text(0.5, 0.5, note, ha="center", transform=panel.transAxes)


def _scale_differences(panel: Axes, y: str, values: list[float]) -> None:
    """Mark the baseline, and keep a blow-up from flattening the rest."""
    panel.axhline(0, color="black", linewidth=1, zorder=1)
    panel.set_ylabel(f"{panel.get_ylabel()} minus the baseline's" + ", points" * is_share(y))
    sizes = [abs(value) for value in values if value]
    if is_share(y):
        panel.yaxis.set_major_formatter(PercentFormatter(1, symbol=None))
    elif sizes and max(sizes) > 300 * (usual := float(np.median(sizes))):
        linear = 10.0 ** np.ceil(np.log10(usual))
        panel.set_yscale("symlog", linthresh=linear, linscale=2)
        panel.set_ylim(min(1.5 * min(values), -linear / 5), max(1.5 * max(values), linear / 5))


def _scale(panel: Axes, y: str, sound: list[float], wild: list[float]) -> float:
    """Take a log scale where values span a decade, and keep a blow-up from flattening the rest. Returns the top."""
    values = sound + wild
    if values and y.endswith("accuracy"):
        stretch_accuracy(panel, min(values), max(values))
    if not values or min(values) <= 0 or max(values) < 8 * min(values) or is_share(y) or "sqnr_db" in y:
        return np.inf
    ceiling = min(max(values), 1000 * max(sound)) if sound else max(values)
    use_log(panel, "y", min(values), ceiling)
    if ceiling < max(values):
        panel.set_ylim(min(values) / 1.5, ceiling)
    return ceiling
