"""What the plots share."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator, PercentFormatter

from qgrad.analysis.configs import Config

_MARKERS = "osD^vP*h<>"
_SHARES = ("numerics/clipped", "numerics/underflow", "numerics/lost", "numerics/sum_")


def literal(text: object, width: int = 60) -> str:
    """A user's text, wrapped, and safe from being read as a formula."""
    printable = "".join(character if character.isprintable() else " " for character in str(text))
    return textwrap.fill(printable, width, max_lines=4, break_on_hyphens=False, placeholder=" …").replace("$", r"\$")


def look(number: int) -> tuple[Any, str]:
    """A colour and a marker for the config at this place; the first hundred pairs all differ."""
    return mpl.colormaps["tab10"](number % 10), _MARKERS[(number + number // 10) % 10]


def legend_label(config: Config) -> str:
    """The config's label, and what became of any runs that did not finish."""
    others = {status: count for status, count in config.endings.items() if status != "finished"}
    mishaps = ", ".join(f"{count} of {len(config.rows)} {status}" for status, count in others.items())
    return f"{config.label} ({mishaps})" if mishaps else config.label


def is_share(key: str) -> bool:
    """Whether the figure `key` lies from 0 to 1."""
    return key.endswith("accuracy") or key.startswith(_SHARES)


def style(axes: Axes, x: str, y: str) -> None:
    """Name the axes, and show shares in per cent."""
    axes.set(xlabel=literal(x), ylabel=literal(y).replace("/", "/\n", len(y) > 30))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if is_share(y):
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def use_log(axes: Axes, which: str, low: float, high: float, base: int = 10) -> None:
    """A logarithmic axis with plain numbers."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    between = (1, 2, 5) if base == 10 else (1, 1.5)
    axis.set_major_locator(LogLocator(base, between if high < 300 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def stretch_accuracy(axes: Axes, low: float, high: float) -> None:
    """Where a run at chance would squeeze the good ones together, space the axis by the logarithm of the error."""
    if high - low > 0.3 and high > 0.9:
        axes.set_yscale(
            "function", functions=(lambda y: -np.log(np.maximum(1.02 - y, 1e-3)), lambda z: 1.02 - np.exp(-z))
        )
        axes.yaxis.set_major_locator(FixedLocator([0.1, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.autoscale_view()
        axes.set_ylabel(f"{axes.get_ylabel()} (stretched near 100%)")


def add_legend(figure: Figure, given: Axes | None, entries: Sequence[tuple[Artist, str]]) -> None:
    """Inside the axes that the user has `given`. Otherwise below the plot, in a figure that grows to hold it."""
    handles, labels = [handle for handle, _ in entries], [literal(label, 100) for _, label in entries]
    stand_ins = ["x"] * len(labels)  # matplotlib would hide a label that begins with an underscore
    if given is not None:
        legend = given.legend(handles, stand_ins, fontsize="small")
    else:
        longest = max(len(line) for label in labels for line in label.splitlines() or [""])
        columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.07 * longest + 0.7))))
        legend = figure.legend(
            handles, stand_ins, loc="outside lower center", ncols=columns, fontsize="small", frameon=False
        )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, usetex=False)
    if given is None:
        figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
