"""Learning curves."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from qgrad.analysis.columns import Names, check_columns, listed, main_score, one_row_a_run
from qgrad.analysis.configs import Config, split
from qgrad.analysis.plots.drawing import add_legend, is_share, legend_label, look, stretch_accuracy, style, use_log
from qgrad.errors import SettingError

_PANELS_A_ROW = 3


def plot_curves(
    history: pd.DataFrame,
    y: Names | None = None,
    x: str = "step",
    by: Names | None = None,
    over: Names = "seed",
    ax: Axes | None = None,
) -> Figure:
    """A line per config: the mean of its finished runs, in a band from the lowest to the highest of them.

    A run that did not finish is dashed and alone, and ends in a cross if it diverged.

    Args:
        history: From `load_history`.
        y: A panel for each of these; by default the training loss and the validation score.
        x: step, epoch (each epoch's last value), or any figure that rises.
        by, over: As for `aggregate`.
        ax: Draw one `y` here, not in a new figure.
    """
    return draw_curves(history, split(one_row_a_run(history, "load_history", "step"), by, over), y, x, ax)


def draw_curves(
    history: pd.DataFrame, configs: list[Config], y: Names | None = None, x: str = "step", ax: Axes | None = None
) -> Figure:
    """The plot of `plot_curves`, for these `configs`."""
    defaults = [key for key in ("train/loss", main_score(history)) if key in history]
    keys = listed(y) if y is not None else defaults if ax is None else defaults[-1:]
    if not keys or (ax is not None and len(keys) > 1):
        raise SettingError("y must name one figure, or, without `ax`, several.")
    for argument, names in (("y", keys), ("x", [x])):
        check_columns(argument, names, history.select_dtypes("number"))
    figure, panels = (ax.get_figure(root=True), [ax]) if ax is not None else _panels(len(keys))
    assert figure is not None
    by_run = dict(iter(history[list(dict.fromkeys(["location", x, *keys]))].groupby("location")))
    for panel, key in zip(panels, keys, strict=True):
        _draw_panel(panel, configs, by_run, x, key)
    entries = [(_key(number, config), legend_label(config)) for number, config in enumerate(configs)]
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


def _draw_panel(panel: Axes, configs: list[Config], by_run: dict[str, pd.DataFrame], x: str, y: str) -> None:
    sound: list[float] = []  # the values of runs that did not diverge
    wild: list[float] = []
    crosses = []
    for number, config in enumerate(configs):
        finished, colour = [], look(number)[0]
        for location, status in zip(config.column("location"), config.column("status"), strict=True):
            if location not in by_run:
                continue
            curve = by_run[location].groupby(x)[y].last().dropna()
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
    ceiling = _scale(panel, y, sound, wild)
    for at, value, colour in crosses:
        panel.plot(at, min(value, ceiling), "X", color=colour, markersize=9, markeredgecolor="white", clip_on=False)
    if not sound and not wild:
        panel.text(0.5, 0.5, "no finite value was logged", ha="center", transform=panel.transAxes)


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
