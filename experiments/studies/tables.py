"""The Markdown tables in the studies' pages."""

import math
import re
from pathlib import Path


def cell(key: str, mean: float, spread: float) -> str:
    """Mean ± standard deviation; shares as percentages."""
    factor, places, unit = (1, 4, "") if key.endswith("loss") else (1, 2, "") if "ratio" in key else (100, 2, "%")
    shown = [f"{factor * value:.{places}f}" for value in (mean, spread) if not math.isnan(value)]
    return " ± ".join(shown) + unit if shown else "-"


def put_table(text: str, readme: Path) -> None:
    """In the place of the page's table that begins with the same heading, or else at its end."""
    page = readme.read_text(encoding="utf-8") if readme.exists() else ""
    old = re.compile(rf"^\|{re.escape(text.split('|')[1])}\|.*\n(\|.*\n)+", re.MULTILINE)
    readme.write_text(old.sub(lambda _: text, page, 1) if old.search(page) else page + text, encoding="utf-8")
