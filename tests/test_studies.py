"""Each study runs a few steps of every case, and its committed results are whole."""

import csv
import statistics
from pathlib import Path

import pandas
import pytest
import yaml
from sample_data import overrides

from experiments.planned_bits import __main__ as planned_bits
from experiments.planned_bits.results import table_of
from experiments.studies.__main__ import main
from experiments.studies.catalogue import STUDIES

ROOT = Path(__file__).parent.parent


def settings(name):
    return yaml.safe_load((ROOT / f"conf/experiment/{name}.yaml").read_text())


def cases(name):
    return settings(name)["hydra"]["sweeper"]["params"]["vars.case"].split(",")


def results(folder):
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.slow
def test_a_few_steps_of_each_case(cli, tmp_path, name):
    data = next(entry["override /data"] for entry in settings(name)["defaults"] if "override /data" in entry)
    small = [*overrides(data, tmp_path), "trainer.batch_size=12", *["data.limit=null"] * (data != "text")]
    sweep = cli("-m", f"experiment={name}", "seed=0", *small, steps=2)
    assert sweep.status == 0, sweep.err
    main([name, str(sweep.folder), "--out", str(tmp_path / "out")])
    rows = results(tmp_path / "out")
    assert [row["vars.case"] for row in rows] == cases(name)
    key = next(iter(STUDIES[name].columns))
    assert [float(row[key]) for row in rows] == pytest.approx(
        [sweep.summary(str(job))[key] for job in range(len(rows))], rel=1e-5
    )
    assert (tmp_path / "out/plot.png").read_bytes().startswith(b"\x89PNG")
    # No two cases are the same run under two names.
    configs = [yaml.safe_load((sweep.folder / f"{job}/config.yaml").read_text()) for job in range(len(rows))]
    assert len({str(config | {"vars": None}) for config in configs}) == len(rows)


@pytest.mark.slow
def test_the_full_size_smaq_study_takes_a_step(cli, tmp_path):
    run = cli("experiment=smaq_cifar10", *overrides("cifar10", tmp_path), "model.width=8", steps=1)
    assert run.summary()["status"] == "finished" and run.summary()["compression/ratio_optimizer_momentum_buffer"] > 2


def test_the_script_refuses_other_runs(cli, capsys):
    with pytest.raises(SystemExit):
        main(["smaq", str(cli().folder)])
    assert "experiment=smaq" in capsys.readouterr().err


@pytest.mark.parametrize("name", STUDIES)
def test_the_committed_table_is_that_of_three_seeds_of_every_case(name):
    folder, key = ROOT / "experiments" / name, next(iter(STUDIES[name].columns))
    rows, page = results(folder), (folder / "README.md").read_text(encoding="utf-8")
    assert [(row["seed"], row["vars.case"]) for row in rows] == [(seed, case) for seed in "012" for case in cases(name)]
    for case in cases(name):
        if scores := [float(row[key]) for row in rows if row["vars.case"] == case and row["status"] == "finished"]:
            shown = page.partition(f"\n| {case} | {len(scores)} of 3 | ")[2].split()[0].rstrip("%")
            factor, last_place = (1, 1e-4) if key.endswith("loss") else (100, 1e-2)
            assert float(shown) == pytest.approx(factor * statistics.mean(scores), abs=last_place)


@pytest.mark.slow
def test_planned_bits_runs_through(tmp_path, monkeypatch):
    monkeypatch.setattr(planned_bits, "PLANS", {"bits8": ("--bits", "8")})
    small = [*overrides("fashion_mnist", tmp_path), "trainer.max_steps=2", "trainer.batch_size=12"]
    places = ["--runs", str(tmp_path / "runs"), "--out", str(tmp_path / "out")]
    planned_bits.main([*small, *places, "--models", "mlp", "--widths", "12", "--seeds", "5"])
    found = [(row["case"], row["bits"], row["status"]) for row in results(tmp_path / "out")]
    assert found == [("--bits 8", "8", "finished"), ("float32", "32", "finished"), ("q4.8:sr", "12", "finished")]


def test_the_table_of_planned_bits_is_that_of_its_results():
    folder = ROOT / "experiments/planned_bits"
    assert table_of(pandas.read_csv(folder / "results.csv")) in (folder / "README.md").read_text(encoding="utf-8")
