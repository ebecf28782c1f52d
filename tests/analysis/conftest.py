import json

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest
import yaml

mpl.use("agg")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture
def add_run(tmp_path):
    """Writes the next job's folder under tmp_path. Settings are named with two underscores for a dot."""
    numbers = iter(range(1000))

    def add(figures=None, status="finished", rows=(), sites=(), name=None, by_step=None, **settings):
        number = next(numbers)
        folder, config = tmp_path / str(number), {"seed": 0, "trainer": {"measure_every": 50}}
        for key, value in settings.items():
            *parents, leaf = key.split("__")
            node = config
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = value
        step = max((row["step"] for row in rows), default=0)
        files = {
            "config.yaml": yaml.safe_dump(config, sort_keys=False),
            "run.json": json.dumps({"format_version": 1, "id": f"id{number}", "name": name or "", "group": None}),
            "summary.json": json.dumps({"format_version": 1, "status": status, "step": step, **(figures or {})}),
            "metrics.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
            "sites.jsonl": "".join(json.dumps(SITE | site) + "\n" for site in sites),
        }
        if by_step is not None:
            files["sites_by_step.jsonl"] = "".join(table(at, own) + "\n" for at, own in by_step.items())
        folder.mkdir()
        for file, text in files.items():
            (folder / file).write_text(text)
        return folder

    return add


def table(step, sites):
    rows = [SITE | site for site in sites]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(column) for column in columns] for row in rows]
    return json.dumps({"format_version": 1, "step": step, "epoch": 1, "columns": columns, "rows": cells})


SITE = {"path": "fc", "role": "output", "parameter": None, "tag": "activation", "codec": "q4.4"}
SITE |= {"clipped": 0.0, "underflow": 0.0, "sqnr_db": 30.0, "min": -1.0, "max": 1.0, "int_bits": 2}
