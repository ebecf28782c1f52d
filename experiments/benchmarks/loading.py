"""How long the analysis takes on a sweep of 1,000 run folders. They are copies of a real run, with other settings."""

import io
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import yaml

from experiments.benchmarks.processes import in_fresh_process
from experiments.benchmarks.timing import print_table

RUNS, SEEDS, REPEATS = 1000, 5, 3
SWEEPS = {"10 codecs x 20 rates x 5 seeds": 10, "another codec in every run": RUNS}


def run(threads: Sequence[int]) -> None:
    """Print the median seconds, each taken in a fresh process. Loading uses one thread."""
    from qgrad.cli import main

    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original")
        with redirect_stdout(io.StringIO()):
            main(["experiment=quickstart", "trainer.epochs=10", "logger=none", f"hydra.run.dir='{original}'"])
        for title, codecs in SWEEPS.items():
            sweep = Path(scratch, str(codecs))
            _multiply(original, sweep, codecs)
            samples = [in_fresh_process(seconds, str(sweep), environment={}) for _ in range(REPEATS)]
            columns[title] = {name: f"{statistics.median(s[name] for s in samples):.2f} s" for name in samples[0]}
    print_table(f"{RUNS:,} run folders", columns)


def _multiply(original: Path, sweep: Path, codecs: int) -> None:
    from qgrad.runs.folder import RunFolder  # here, so that `seconds` finds nothing imported

    config = yaml.safe_load((original / "config.yaml").read_bytes())
    identity = json.loads((original / "run.json").read_bytes())
    for number in range(RUNS):
        folder = shutil.copytree(original, sweep / str(number))
        bits, rate = number * codecs // RUNS, (1 + number // SEEDS % 20) / 100
        config["seed"], config["optimizer"]["lr"] = number % SEEDS, rate
        for fields in (config["quantizer"]["forward"], config["codecs"]["quantizer"]["forward"]["fields"]):
            fields["frac_bits"] = bits
        name = f"quantizer.forward.frac_bits={bits},optimizer.lr={rate},seed={number % SEEDS}"
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (folder / "run.json").write_text(json.dumps(identity | {"id": f"{number:012x}", "name": name}))
        RunFolder(folder).seal()


def seconds(sweep: str) -> dict[str, float]:
    """The time of each step, the first time that it is taken."""
    marks = {"": time.perf_counter()}
    from qgrad.analysis import aggregate, load_history, load_runs, load_sites

    marks["importing qgrad.analysis"] = time.perf_counter()
    runs = load_runs(sweep)
    marks["load_runs"] = time.perf_counter()
    assert list(runs["status"]) == ["finished"] * RUNS
    for load, source in ((aggregate, runs), (load_history, sweep), (load_sites, sweep)):
        load(source)
        marks[load.__name__] = time.perf_counter()
    times = list(marks.values())
    return {name: end - start for name, start, end in zip(list(marks)[1:], times, times[1:], strict=False)}
