"""The report: a table for the terminal, and one HTML page that needs no other file."""

import base64
import functools
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from qgrad.analysis.columns import BITS, Names, is_figure, lower_is_better, main_score
from qgrad.analysis.configs import Config, show, split
from qgrad.analysis.findings.finding import Finding
from qgrad.analysis.findings.verdict import Explanation, explain_record
from qgrad.analysis.frames import Place, Source, history_frame, read, runs_frame, sites_frame
from qgrad.analysis.plots.curves import Baseline, draw_curves, find_baseline
from qgrad.analysis.plots.drawing import legend_label
from qgrad.analysis.plots.exponents import draw_exponents
from qgrad.analysis.plots.pareto import draw_pareto
from qgrad.analysis.plots.site_map import draw_sites
from qgrad.analysis.records import Record, Unreadable
from qgrad.analysis.seeds import summarize
from qgrad.common.files import replacing
from qgrad.common.tables import format_table
from qgrad.errors import SettingError

_CURVES_A_PLOT, _MOST_CURVES, _MOST_MAPS, _DPI = 8, 40, 12, 140
_MOST_EXPLAINED, _MOST_HISTOGRAMS, _SITES_A_HISTOGRAM = 40, 4, 3
_MEASURED = {"compression/orig_size", "numerics/sum_overflow"}
_TOLD = ("failed", "unreadable")
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 76em; margin: 2em auto;
  padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.2em; margin-top: 2em }
h3 { font-size: 1em; margin: 1em 0 0 }
div { overflow-x: auto } img { max-width: 100%; display: block; margin: 1em 0 } summary { cursor: pointer }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0.5em 0 }
th, td { text-align: left; vertical-align: top; padding: 0.2em 1.2em 0.2em 0; border-bottom: 1px solid #ddd }
"""


def report(
    source: Source,
    output: Place | None = None,
    by: Names | None = None,
    over: Names = "seed",
    group: str | None = None,
    baseline: Baseline | None = None,
) -> Path:
    """Print the configs, the best by validation first, and write a page with that table, findings and plots.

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
        configs = _ranked(split(runs, by, over), main_score(runs))
        reference = _float_config(configs) if baseline is None else find_baseline(configs, baseline)
        overview, counts = _overview(runs, configs), _counts(runs)
        print(f"{format_table(*overview)}\n\n{counts}")
        explained = _explained(records, configs)
        if troubled := [config for config in explained if explained[config]]:
            rows = [(config.label, explained[config][0].findings[0].finding) for config in troubled]
            print(f"\n{format_table(('config', 'first finding'), rows)}")
        with plt.ioff():
            sections = [*_findings(explained, len(configs)), *_pareto(runs, configs)]
            sections += [*_curves(records, configs, reference), *_maps(records, configs)]
            sections += _histograms(records, explained)
    for warning in caught or ():
        warnings.warn(warning.message, stacklevel=2)
    notes = dict.fromkeys(str(warning.message) for warning in caught or () if warning.category is UserWarning)
    title = ", ".join(runs["group"].dropna().unique()[:3]) or "qgrad report"
    head = [
        "<!doctype html>",
        '<html lang="en"><meta charset="utf-8">',
        _tag("title", title),
        f"<style>{_STYLE}</style>",
    ]
    body = [_tag("h1", title), _tag("p", counts), *(_tag("p", f"Warning: {note}") for note in notes), _table(*overview)]
    page = "\n".join([*head, *body, *sections, *_details(runs, configs), "</html>\n"])
    return _write(page, _default_path(source) if output is None else Path(output).expanduser())


def _default_path(source: Source) -> Path:
    is_folder = isinstance(source, str | Path) and not str(source).startswith("wandb:")
    return Path(str(source) if is_folder else "", "report.html").expanduser()


def _write(page: str, path: Path) -> Path:
    path = path / "report.html" if path.is_dir() else path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SettingError(f"{path} cannot be written: {error.strerror}. Choose another output.") from None
    return path


def _ranked(configs: list[Config], score: str) -> list[Config]:
    """The mean of the seeds that survived flatters a config, so those with a diverged run come after the others."""
    if score not in configs[0].everyone:
        return configs
    table = summarize(configs, [score])
    errors = table[score] * (1 if lower_is_better(score) else -1)
    is_fragile = errors.notna() & (table["diverged"] > 0)
    order = pd.DataFrame({"unscored": errors.isna(), "fragile": is_fragile, "error": errors})
    return [configs[at] for at in order.sort_values(list(order), kind="stable").index]


def _overview(runs: pd.DataFrame, configs: list[Config]) -> tuple[list[str], list[list[str]]]:
    score = main_score(runs)
    keys = [key for key in dict.fromkeys([score, "val/loss", score.replace("val/", "test/"), BITS]) if key in runs]
    rows = []
    for config, (_, row) in zip(configs, summarize(configs, keys).iterrows(), strict=True):
        ended = ", ".join(f"{count} {status}" for status, count in config.endings.items())
        rows.append([config.label, ended, *(_mean_and_spread(row, key) for key in keys)])
    return ["config", "runs", *("bits" if key == BITS else key for key in keys)], rows


def _counts(runs: pd.DataFrame) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in runs["status"].value_counts().items())
    return f"{counts}. Scores are the mean ± standard deviation of the finished runs, ranked by {main_score(runs)}."


def _mean_and_spread(row: pd.Series, key: str) -> str:
    mean, spread = row[key], row[f"{key}_std"]
    if math.isnan(mean):
        return "-"
    form = ".2%" if key.endswith("accuracy") else ".2f" if key == BITS else ",.0f" if 1e4 <= mean < 1e15 else "#.4g"
    is_shown = not math.isnan(spread) and (key != BITS or spread >= 0.005)
    return f"{mean:{form}}" + f" ± {spread:{form.replace('#.4g', '.2g')}}" * is_shown


def _float_config(configs: list[Config]) -> Config | None:
    names = [column for column in configs[0].everyone if column.startswith("codecs.") and column.endswith(".name")]
    finished = [config for config in configs if "finished" in config.endings]
    in_float = [config for config in finished if all(pd.isna(config.column(name)[0]) for name in names)]
    return in_float[0] if len(in_float) == 1 and len(configs) > 1 else None


def _explained(records: list[Record], configs: list[Config]) -> dict[Config, list[Explanation]]:
    """The runs that have findings, in the worst configs, which have the most to explain. They stay in their order."""
    explained = {}
    for config in configs[-_MOST_EXPLAINED:]:
        # The page tells of the others' errors elsewhere.
        own = [record for record in _records_of(records, [config]) if record.summary["status"] not in _TOLD]
        explained[config] = [each for each in map(explain_record, own) if each.findings]
    return explained


def _findings(explained: dict[Config, list[Explanation]], configs: int) -> Iterator[str]:
    yield _tag("h2", "Findings")
    if not any(explained.values()):
        yield _tag("p", "Nothing was found.")
    for number, (config, runs) in enumerate(pair for pair in explained.items() if pair[1]):
        which = f"{len(runs)} of {len(config.rows)} runs have findings. These are of {runs[0].record.location}."
        parts = [_tag("p", f"{which} {runs[0].outcome}" if len(config.rows) > 1 else runs[0].outcome)]
        parts += [_finding(finding) for finding in runs[0].findings]
        yield _folded(f"{config.label}: {runs[0].findings[0].finding}", "".join(parts), is_open=number < 3)
    if len(explained) < configs:
        yield _tag("p", f"These are of the worst {len(explained)} of {configs} configs. `qgrad explain` takes any.")


def _finding(finding: Finding) -> str:
    rows = (f"<tr>{_tag('th', name)}{_tag('td', text)}</tr>" for name, text in finding.details().items())
    return f"{_tag('h3', finding.finding)}<div><table>{''.join(rows)}</table></div>"


def _histograms(records: list[Record], explained: dict[Config, list[Explanation]]) -> Iterator[str]:
    """The sites of each first finding. Without findings, the noisiest sites of the worst configs."""
    images: list[str] = []
    worst_first = list(explained)[::-1]
    for config in sorted(worst_first, key=lambda config: not explained[config]):
        runs = explained[config]
        record = runs[0].record if runs else _records_of(records, [config])[0]
        if len(images) == _MOST_HISTOGRAMS or not _has_site_history(record):
            continue
        sites = sites_frame([record], by_step=True)
        if runs and (addresses := runs[0].findings[0].addresses[:_SITES_A_HISTOGRAM]):
            wanted = [(address["path"], address["role"], address["tag"]) for address in addresses]
            sites = sites[pd.MultiIndex.from_frame(sites[["path", "role", "tag"]]).isin(wanted)]
        if sites["codec"].notna().any():
            image = _image(functools.partial(draw_exponents, sites, _SITES_A_HISTOGRAM), f"Exponents of {config.label}")
            images.append(_folded(config.label, image, is_open=not images))
    if images:
        yield _tag("h2", "Exponents")
        yield _tag("p", "One run's sites: those of its first finding, or the noisiest. plot_exponents draws any.")
        yield from images


def _has_site_history(record: Record) -> bool:
    try:
        return record.summary["status"] != "unreadable" and bool(record.site_history_file())
    except Unreadable:
        return False


def _pareto(runs: pd.DataFrame, configs: list[Config]) -> Iterator[str]:
    if len(configs) > 1:
        yield _tag("h2", "Score against bits")
        yield _image(lambda: draw_pareto(runs, configs), "Score against bits")
    if len(configs) > 1 and "cost/bops" in runs and runs["cost/bops"].nunique() > 1:
        yield _image(lambda: draw_pareto(runs, configs, x="cost/bops"), "Score against bit operations")


def _records_of(records: list[Record], configs: list[Config]) -> list[Record]:
    wanted = {location for config in configs for location in config.column("location")}
    return [record for record in records if record.location in wanted]


def _chosen(configs: list[Config], most: int) -> list[Config]:
    """The best, and in up to a third of the places those that diverged, which have the most to explain."""
    diverged = [config for config in configs if "diverged" in config.endings][: most // 3]
    kept = [*diverged, *(config for config in configs if config not in diverged)][:most]
    return [config for config in configs if config in kept]


def _curves(records: list[Record], configs: list[Config], baseline: Config | None) -> Iterator[str]:
    yield _tag("h2", "Learning curves")
    chosen = _chosen(configs, _MOST_CURVES)
    history = history_frame(_records_of(records, [*chosen, *filter(None, [baseline])]))
    if history.empty:
        yield _tag("p", "No training step was logged.")
        return
    yield _tag("p", "Each line is the mean of the finished runs, in a band from the lowest to the highest of them.")
    size = math.ceil(len(chosen) / math.ceil(len(chosen) / _CURVES_A_PLOT))
    for start in range(0, len(chosen), size):
        draw = functools.partial(draw_curves, history, some := chosen[start : start + size])
        yield _image(draw, "Learning curves")
        if baseline is not None and some != [baseline]:
            yield _image(functools.partial(draw, baseline=baseline), f"The difference from {baseline.label}")
    if len(chosen) < len(configs):
        yield _tag("p", f"These are {len(chosen)} of {len(configs)} configs. qgrad.analysis.plot_curves draws any.")


def _maps(records: list[Record], configs: list[Config]) -> Iterator[str]:
    yield _tag("h2", "Sites")
    measured = {record.location for record in records if _MEASURED & record.summary.keys()}
    coded = [config for config in configs if measured.intersection(config.column("location"))]
    chosen = _chosen(coded, _MOST_MAPS)
    yield _tag("p", "Darker is worse, and grey is not coded." if chosen else "No coded tensor was measured.")
    for config in chosen:
        sites = sites_frame(_records_of(records, [config]))
        if not sites.empty:
            is_open = config is chosen[0] or "diverged" in config.endings
            image = _image(functools.partial(draw_sites, sites), f"The sites of {config.label}")
            yield _folded(legend_label(config), image, is_open)
    if len(chosen) < len(coded):
        yield _tag("p", f"These are {len(chosen)} of {len(coded)} configs. qgrad.analysis.plot_sites draws any.")


def _details(runs: pd.DataFrame, configs: list[Config]) -> Iterator[str]:
    yield _tag("h2", "Details")
    if settings := list(configs[0].settings):
        rows = ([config.label, *(show(config.settings.get(key, "-")) for key in settings)] for config in configs)
        yield _folded("The settings that differ", _table(["config", *settings], rows))
    keys = list(filter(is_figure, runs.select_dtypes("number")))
    means = summarize(configs, keys)
    rows = ([row["label"], *(_mean_and_spread(row, key) for key in keys)] for _, row in means.iterrows())
    yield _folded("Every figure", _table(["config", *keys], rows))
    columns = ["name", "status", "step", "error", "location"]
    rows = (["" if pd.isna(cell) else show(cell) for cell in row] for row in runs[columns].itertuples(index=False))
    yield _folded("Every run", _table(columns, rows), is_open=runs["error"].notna().any())


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def _folded(title: str, content: str, is_open: bool = False) -> str:
    return f"<details{' open' * bool(is_open)}>{_tag('summary', title)}{content}</details>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[_tag("th", name) for name in header], *([_tag("td", cell) for cell in row] for row in rows)]
    return "<div><table>\n" + "".join(f"<tr>{''.join(line)}</tr>\n" for line in lines) + "</table></div>"


def _image(draw: Callable[[], Figure], description: str) -> str:
    try:
        figure = draw()
    except SettingError as reason:
        return _tag("p", str(reason))
    try:
        with io.BytesIO() as file:
            figure.savefig(file, format="png", dpi=_DPI, metadata={"Software": None})
            content = base64.b64encode(file.getvalue()).decode()
    finally:
        plt.close(figure)
    width = round(96 * figure.get_figwidth())
    return f'<img alt="{escape(description)}" width="{width}" src="data:image/png;base64,{content}">'
