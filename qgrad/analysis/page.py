"""The report: a table for the terminal, and one HTML page that needs no other file."""

import base64
import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from qgrad.analysis.columns import BITS, Names, is_figure, lower_is_better, main_score
from qgrad.analysis.configs import Baseline, Config, find_baseline, in_float, show, split
from qgrad.analysis.findings.verdict import Explanation, explain_record
from qgrad.analysis.frames import Place, Source, history_frame, read, runs_frame, sites_frame
from qgrad.analysis.plots.curves import draw_curves
from qgrad.analysis.plots.drawing import legend_label
from qgrad.analysis.plots.exponents import draw_exponents
from qgrad.analysis.plots.pareto import draw_pareto
from qgrad.analysis.plots.site_map import draw_sites
from qgrad.analysis.records import Record, Unreadable
from qgrad.analysis.seeds import summarize
from qgrad.common.files import Output, replacing
from qgrad.common.tables import format_table
from qgrad.errors import SettingError

_CURVES_A_PLOT, _MOST_CURVES, _MOST_MAPS = 8, 40, 12
_MOST_EXPLAINED, _MOST_HISTOGRAMS, _SITES_A_HISTOGRAM = 40, 4, 3
_LEGEND = "Scores are the mean ± standard deviation of the finished runs, ranked by"
_MEASURED = {"compression/orig_size", "numerics/sum_overflow"}

Table = tuple[list[str], list[list[str]]]
Image = dict[str, Any]
"""A plot's `png` in base64 and its `width`, or else the `reason` why it cannot be drawn."""


def report(
    source: Source,
    output: Place | None = None,
    by: Names | None = None,
    over: Names = "seed",
    group: str | None = None,
    baseline: Baseline | None = None,
) -> Path:
    """Print the configs, the best by validation first, and write a page with that table, findings and plots.

    Configs are ranked by `val/accuracy`, by `val/pearson` for regression, and by `val/loss` for language models and the
    rest. One with a diverged run comes last.

    The page needs no other file. It also has the settings that differ, every metric, and every run with its error. For
    a large sweep it draws the curves of 40 configs and the site maps of 12: the best, and some that diverged. It
    explains the worst 40, and draws the exponents of up to four.

    Args:
        source, group: As for `load_runs`.
        output: By default report.html, in `source` if that is one folder and otherwise in the working directory.
        by, over: As for `aggregate`.
        baseline: As for `plot_curves`; by default the config in float, if there is just one.

    Returns:
        The page's path.
    """
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables have the same text
        records = read(source, group)
        if not records:
            raise SettingError("There is no run to report on.")
        runs = runs_frame(records)
        score = main_score(runs)
        configs = _ranked(split(runs, by, over), score)
        reference = _float_config(configs) if baseline is None else find_baseline(configs, baseline)
        keys = [key for key in dict.fromkeys([score, "val/loss", score.replace("val/", "test/"), BITS]) if key in runs]
        overview = _overview(configs, keys)
        counts = ", ".join(f"{count} {status}" for status, count in runs["status"].value_counts().items())
        counts += f". {_LEGEND} {score}."
        printed = [format_table(*overview), counts]
        by_location = {record.location: record for record in records}
        records_of = {config: [by_location[at] for at in config.column("location")] for config in configs}
        explained = {config: _explanations(records_of[config]) for config in configs[-_MOST_EXPLAINED:]}
        if firsts := [(config.label, own[0].findings[0].finding) for config, own in explained.items() if own]:
            printed.append(format_table(("config", "first finding"), firsts))
        with plt.ioff():
            plots = _fronts(runs, configs) | _curves(records_of, reference) | _maps(records_of)
            plots["histograms"] = list(itertools.islice(_histograms(records_of, explained), _MOST_HISTOGRAMS))
    for warning in caught or ():
        warnings.warn(warning.message, stacklevel=2)
    source_text = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source_text, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        title=", ".join(runs["group"].dropna().unique()[:3]) or "qgrad report",
        warnings=[str(warning.message) for warning in caught or () if warning.category is UserWarning],
        counts=counts,
        overview=overview,
        configs=configs,
        explained=explained,
        **plots,
        **_details(runs, configs),
    )
    try:
        return _write(page, source, output)
    finally:  # last, since a pipe into `head` may have closed
        print("\n\n".join(printed))


def _write(page: str, source: Source, output: Place | None) -> Path:
    if output is None:
        output = source if isinstance(source, str | Path) and not str(source).startswith("wandb:") else "."
    path = Path(output).expanduser()
    path = path / "report.html" if path.is_dir() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, Output.file("report", _is_report, "Choose another output")) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SettingError(f"{path} cannot be written: {error.strerror}. Choose another output.") from None
    return path


def _is_report(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        start = file.read(2**16)
    return start.lstrip().startswith("<!doctype html>") and _LEGEND in start


def _ranked(configs: list[Config], score: str) -> list[Config]:
    """The configs, the best first. Those with a diverged run come last, since the survivors' mean flatters them."""
    if score not in configs[0].everyone:
        return configs
    table = summarize(configs, [score])
    errors = table[score] if lower_is_better(score) else -table[score]
    order = pd.DataFrame({"late": errors.isna() | (table["diverged"] > 0), "error": errors})
    return [configs[at] for at in order.sort_values(list(order), kind="stable").index]


def _float_config(configs: list[Config]) -> Config | None:
    """The one finished config without a codec, if there is just one and it has others beside it."""
    found = in_float(configs)
    return found[0] if len(found) == 1 and len(configs) > 1 else None


def _explanations(records: list[Record]) -> list[Explanation]:
    """The runs that have findings. The errors of failed and unreadable ones are elsewhere on the page."""
    ended = [record for record in records if record.summary["status"] not in ("failed", "unreadable")]
    return [explanation for explanation in map(explain_record, ended) if explanation.findings]


def _overview(configs: list[Config], keys: list[str]) -> Table:
    header, rows = _means(configs, keys)
    for config, row in zip(configs, rows, strict=True):
        row.insert(1, ", ".join(f"{count} {status}" for status, count in config.endings.items()))
    return ["config", "runs", *("bits" if key == BITS else key for key in header[1:])], rows


def _means(configs: list[Config], keys: list[str]) -> Table:
    rows = summarize(configs, keys).to_dict("records")
    return ["config", *keys], [[row["label"], *(_mean_and_spread(row, key) for key in keys)] for row in rows]


def _mean_and_spread(row: dict[str, float], key: str) -> str:
    mean, spread = row[key], row[f"{key}_std"]
    if math.isnan(mean):
        return "-"
    form, spread_form = (",.0f", ",.0f") if 1e4 <= mean < 1e15 else ("#.4g", ".2g")
    if key.endswith("accuracy") or key == BITS:
        form = spread_form = ".2f" if key == BITS else ".2%"
    if math.isnan(spread) or (key == BITS and spread < 0.005):
        return f"{mean:{form}}"
    return f"{mean:{form}} ± {spread:{spread_form}}"


def _details(runs: pd.DataFrame, configs: list[Config]) -> dict[str, Any]:
    keys, columns = list(configs[0].settings), ["name", "status", "step", "error", "location"]
    settings = [[config.label, *(show(config.settings.get(key, "-")) for key in keys)] for config in configs]
    every_run = [["" if pd.isna(cell) else show(cell) for cell in row] for row in runs[columns].itertuples(index=False)]
    return {
        "settings": (["config", *keys], settings) if keys else None,
        "every_figure": _means(configs, list(filter(is_figure, runs.select_dtypes("number")))),
        "every_run": (columns, every_run),
        "has_errors": runs["error"].notna().any(),
    }


def _fronts(runs: pd.DataFrame, configs: list[Config]) -> dict[str, Any]:
    costs = {"bits": BITS}
    if "cost/bops" in runs and runs["cost/bops"].nunique() > 1:
        costs["bit operations"] = "cost/bops"
    return {"fronts": {name: _image(draw_pareto, runs, configs, x=x) for name, x in costs.items() if len(configs) > 1}}


def _chosen(configs: list[Config], most: int) -> list[Config]:
    """The best configs, and in up to a third of the places those that diverged, which have the most to explain."""
    diverged = [config for config in configs if "diverged" in config.endings][: most // 3]
    kept = [*diverged, *(config for config in configs if config not in diverged)][:most]
    return [config for config in configs if config in kept]


def _curves(records_of: dict[Config, list[Record]], baseline: Config | None) -> dict[str, Any]:
    chosen, images = _chosen(list(records_of), _MOST_CURVES), []
    needed = [config for config in records_of if config in chosen or config is baseline]
    history = history_frame([record for config in needed for record in records_of[config]])
    size = math.ceil(len(chosen) / math.ceil(len(chosen) / _CURVES_A_PLOT))
    for start in () if history.empty else range(0, len(chosen), size):
        some = chosen[start : start + size]
        images.append(("Learning curves", _image(draw_curves, history, some)))
        if baseline is not None and some != [baseline]:
            description = f"The difference from {baseline.label}"
            images.append((description, _image(draw_curves, history, some, baseline=baseline)))
    return {"curves": images, "curves_drawn": len(chosen)}


def _maps(records_of: dict[Config, list[Record]]) -> dict[str, Any]:
    measured = [config for config, own in records_of.items() if any(_MEASURED & each.summary.keys() for each in own)]
    chosen, maps = _chosen(measured, _MOST_MAPS), []
    for config in chosen:
        sites = sites_frame(records_of[config])
        if not sites.empty:
            maps.append((config, legend_label(config), _image(draw_sites, sites)))
    return {"maps": maps, "maps_drawn": len(chosen), "measured": len(measured)}


def _histograms(
    records_of: dict[Config, list[Record]], explained: dict[Config, list[Explanation]]
) -> Iterator[tuple[Config, Image]]:
    """The exponents at the sites of each first finding, and then at the noisiest sites of the other configs."""
    worst_first = list(explained.items())[::-1]
    for config, runs in sorted(worst_first, key=lambda pair: not pair[1]):
        record = runs[0].record if runs else records_of[config][0]
        if not _has_site_history(record):
            continue
        sites = sites_frame([record], by_step=True)
        if runs and runs[0].findings[0].addresses:
            wanted = pd.DataFrame(runs[0].findings[0].addresses[:_SITES_A_HISTOGRAM])[["path", "role", "tag"]]
            sites = sites.merge(wanted.drop_duplicates())
        if sites["codec"].notna().any():
            yield config, _image(draw_exponents, sites, _SITES_A_HISTOGRAM)


def _has_site_history(record: Record) -> bool:
    try:
        return record.summary["status"] != "unreadable" and bool(record.site_history_file())
    except Unreadable:
        return False


def _image(draw: Callable[..., Figure], *args: Any, **options: Any) -> Image:
    try:
        figure = draw(*args, **options)
    except SettingError as reason:
        return {"reason": str(reason)}
    plt.close(figure)  # pyplot lets go of it, and it can still be saved
    figure.savefig(file := io.BytesIO(), format="png", dpi=140, metadata={"Software": None})
    return {"png": base64.b64encode(file.getvalue()).decode(), "width": round(96 * figure.get_figwidth())}
