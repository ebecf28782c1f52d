"""Where in a model the codecs do harm."""

import math
from collections.abc import Callable
from typing import NamedTuple

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qgrad.analysis.columns import Names, listed, one_row_a_run
from qgrad.analysis.configs import split
from qgrad.analysis.plots.drawing import literal
from qgrad.errors import SettingError, check_choice, check_whole
from qgrad.metrics.details import GRADIENT, SUM_TAGS

_MOST_ROWS = 120


class _Panel(NamedTuple):
    title: str
    worst: str
    harm: Callable[[float], float]
    """From 0 to 1. It is the same for every run, so that maps can be compared."""
    spell: Callable[[float], str]


def _percent(share: float) -> str:
    if 0 < share < 1e-4 or 0.995 <= share < 1:  # neither may pass for none or for all
        return "<.01" if share < 1e-4 else ">99"
    return f"{100 * share:.0f}" if share >= 0.0995 else f"{100 * share:.2g}" if share >= 0.01 else f"{100 * share:.1g}"


def _decibels(value: float) -> str:
    return f"{round(value)}" if math.isfinite(value) else "exact" if value > 0 else "over-\nflow"


def _rare_harm(share: float) -> float:
    """A single value out of range can end a run, so the smallest share already shows."""
    return share and max(0.2, 1 + math.log10(share) / 5)


_PANELS = {
    "clipped": _Panel("clipped, %", "max", _rare_harm, _percent),
    "underflow": _Panel("sent to zero, % of non-zeros", "max", lambda share: share, _percent),
    "sqnr_db": _Panel("signal to noise, dB", "min", lambda decibels: 1 - decibels / 40, _decibels),
    "int_bits": _Panel("integer bits needed", "max", lambda bits: bits / 24, lambda bits: f"{bits:.0f}"),
    "lost_updates": _Panel("lost updates, %", "max", lambda share: share, _percent),
    "overflow": _Panel("sums that overflow, %", "max", _rare_harm, _percent),
    "swamping": _Panel("swamped products, %", "max", lambda share: share, _percent),
    "grad_error": _Panel("gradient's error, % of float", "max", lambda share: share, _percent),
}


def plot_sites(
    sites: pd.DataFrame,
    figures: Names = ("clipped", "underflow", "sqnr_db"),
    over: Names = "seed",
    most_rows: int = _MOST_ROWS,
) -> Figure:
    """A map of one config, with a row per layer and a column per role. Darker is worse, and grey is not coded.

    A cell shows the worst of its sites: over seeds, over a schedule's codecs, and in the optimizer over the layer's
    parameters.

    Args:
        sites: From `load_sites`.
        figures: A panel for each: clipped, underflow, sqnr_db, int_bits, lost_updates, overflow, swamping or
            grad_error.
        over: As for `aggregate`.
        most_rows: With more layers than this, neighbours share a row, which shows the worst of them.
    """
    check_whole("most_rows", most_rows, 1)
    configs = split(one_row_a_run(sites, "load_sites", "role"), over=over)
    if len(configs) > 1:
        labels = "; ".join(config.label for config in configs[:4]) + "; ..." * (len(configs) > 4)
        raise SettingError(f"A map shows one config, and these sites are of {len(configs)}: {labels}. Choose its rows.")
    return draw_sites(sites[sites["location"].isin(configs[0].column("location"))], figures, most_rows)


def draw_sites(
    sites: pd.DataFrame, figures: Names = ("clipped", "underflow", "sqnr_db"), most_rows: int = _MOST_ROWS
) -> Figure:
    """The plot of `plot_sites`, for all these `sites`."""
    figures = listed(figures)
    for name in figures or [""]:
        check_choice("figures", name, _PANELS)
    if (sites := sites if "grad_error" in figures else sites[sites["role"] != GRADIENT]).empty:
        raise SettingError("There is nothing to plot: no coded site was measured.")
    places = [_place(*site) for site in sites[["path", "role", "parameter", "tag"]].itertuples(index=False)]
    cells = pd.DataFrame(places, columns=["layer", "role", "rank"])
    cells[figures] = sites[figures].to_numpy(float)
    if "sqnr_db" in figures:
        cells.loc[cells["sqnr_db"].isna() & (sites["clipped"].to_numpy() > 0), "sqnr_db"] = -math.inf
    layers = sorted(cells["layer"].unique(), key=lambda layer: layer == "(model)")
    notes = [f"Each cell shows the worst of {count} runs."] if (count := sites["location"].nunique()) > 1 else []
    if (share := math.ceil(len(layers) / most_rows)) > 1:
        notes.append(f"Each row shows the worst of up to {share} layers.")
        row_of = _shared_rows(layers, share)
        cells["layer"], layers = cells["layer"].map(row_of), list(dict.fromkeys(row_of.values()))
    roles = list(cells.sort_values("rank", kind="stable")["role"].unique())

    # Wide maps go below one another.
    across = len(figures) if len(figures) * len(roles) <= 24 else 1
    down, margin = len(figures) // across, 0.4 + 0.075 * min(60, max(map(len, layers)))
    size = (margin + across * max(2.5, 0.52 * len(roles)), down * (1.4 + 0.3 * len(layers)))
    figure, panels = plt.subplots(down, across, figsize=size, sharey=True, squeeze=False, layout="constrained")
    for axes, name in zip(panels.flat, figures, strict=True):
        worst = cells.groupby(["layer", "role"])[name].agg(_PANELS[name].worst).unstack()
        _draw_panel(axes, _PANELS[name], worst.reindex(index=layers, columns=roles))
    if notes:
        figure.supxlabel(" ".join(notes), fontsize="small")
    return figure


def _shared_rows(layers: list[str], share: int) -> dict[str, str]:
    """The row of each layer, named after the first and the last layer in it."""
    bands = [layers[start : start + share] for start in range(0, len(layers), share)]
    return {layer: f"{band[0]} … {band[-1]}" if len(band) > 1 else layer for band in bands for layer in band}


def _place(path: str, role: str, parameter: object, tag: str) -> tuple[str, str, int]:
    """A site's layer and column, and where that column goes: the forward pass, the backward pass, the optimizer."""
    if role == GRADIENT:
        return path.rpartition(".")[0] or "(model)", "gradient", 3
    if tag in SUM_TAGS.values():
        return path or "(model)", f"{role.removesuffix('accumulate')}{tag.removeprefix('sum_')} sums", 2
    is_of_optimizer = role in ("weight", "weight_grad", "accumulator") or role.startswith("optimizer_")
    if is_of_optimizer and not isinstance(parameter, str):  # its path is a parameter's name
        column = "stored weight" if role == "weight" else role.removeprefix("optimizer_").replace("_grad", " grad")
        return path.rpartition(".")[0] or "(model)", column, 3 if role == "weight_grad" else 4
    if not path and role in ("loss", "saved"):
        return "(model)", tag.replace("_", " "), 5
    if "." in role:  # an operand of a matmul
        return path or "(model)", role, 0 if role.startswith("output.") else 2
    if tag.endswith("_grad"):
        return path or "(model)", f"{role} grad", 2
    return path or "(model)", role, 0 if isinstance(parameter, str) else 1


def _draw_panel(axes: Axes, panel: _Panel, table: pd.DataFrame) -> None:
    values = table.to_numpy(float)
    harm = np.clip([[value if math.isnan(value) else panel.harm(value) for value in row] for row in values], 0, 1)
    colours = mpl.colormaps["OrRd"].with_extremes(bad="0.88")
    axes.pcolormesh(np.ma.masked_invalid(harm), cmap=colours, vmin=0, vmax=1, edgecolors="white", linewidth=1)
    for row, column in np.argwhere(~np.isnan(values)):
        text, ink = panel.spell(values[row, column]), "white" if harm[row, column] > 0.6 else "black"
        size = 6 if "\n" in text else 8
        axes.text(column + 0.5, row + 0.5, text, color=ink, ha="center", va="center", size=size, linespacing=0.9)
    axes.set_title(panel.title, fontsize="medium")
    axes.set_xticks(np.arange(table.shape[1]) + 0.5, map(literal, table.columns), rotation=40, ha="right")
    axes.set_yticks(np.arange(len(table)) + 0.5, map(literal, table.index))
    axes.set_ylim(len(table), 0)
    axes.tick_params(length=0, labelsize="small")
    axes.spines[:].set_visible(False)
    for label in axes.get_xticklabels():
        label.set_rotation_mode("anchor")
