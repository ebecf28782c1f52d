"""Logged runs as DataFrames, their means over seeds, plots and a report."""

import importlib
from typing import TYPE_CHECKING, Any

from qgrad.analysis.frames import load_history, load_runs, load_sites
from qgrad.analysis.seeds import aggregate

if TYPE_CHECKING:
    from qgrad.analysis.page import report
    from qgrad.analysis.plots.curves import plot_curves
    from qgrad.analysis.plots.pareto import plot_pareto
    from qgrad.analysis.plots.site_map import plot_sites

__all__ = ["aggregate", "load_history", "load_runs", "load_sites", "plot_curves", "plot_pareto", "plot_sites", "report"]

# These import matplotlib, which a script that only loads runs should not wait for.
_DRAWING = {
    "plot_curves": "plots.curves",
    "plot_pareto": "plots.pareto",
    "plot_sites": "plots.site_map",
    "report": "page",
}


def __getattr__(name: str) -> Any:
    if name in _DRAWING:
        return getattr(importlib.import_module(f"{__name__}.{_DRAWING[name]}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
