"""Run folders that a release wrote are skipped, resumed, taken as a start, and pooled with new runs."""

import json
import shutil

import numpy as np
import pytest
import torch
from released.files import V1, V2
from released.v1.commands import FINISHED, INTERRUPTED, SMALL, SWEEP
from released.v2 import commands as second
from torch import nn

import qgrad
from qgrad.analysis import aggregate, load_history, load_runs, load_sites
from qgrad.tasks.datasets.images import digits

RUNS, SECOND_RUNS = V1.folder / "runs", V2.folder / "runs"


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def weights(path):
    """The layers' weights in a model file or a checkpoint, as one vector."""
    saved = torch.load(path, weights_only=True)
    state = saved["state_dict" if "state_dict" in saved else "model"]
    return torch.cat([x.flatten() for name, x in state.items() if name.endswith(".weight")])


@pytest.mark.parametrize(("source", "count"), [(RUNS, 7), (SECOND_RUNS, 10)], ids=["v1", "v2"])
def test_every_file_is_read(source, count):
    runs, history, sites = load_runs(source), load_history(source), load_sites(source)
    folders = [path.parent for path in source.rglob("summary.json")]
    assert len(runs) == len(folders) == count
    for folder in folders:
        summary = json.loads((folder / "summary.json").read_text())
        del summary["format_version"]
        (run,) = runs[runs["location"] == str(folder)].to_dict("records")
        assert {key: run[key] for key, value in summary.items() if value is not None}.items() <= summary.items()
        assert list(history[history["run"] == run["run"]]["train/loss"]) == [row["train/loss"] for row in rows(folder)]
        assert sum(sites["run"] == run["run"]) == len((folder / "sites.jsonl").read_text().splitlines())


def test_a_finished_run_is_skipped(cli, old_run):
    again = cli(*FINISHED, steps=None, folder=old_run("finished"))
    assert again.status == 0 and "skipped" in again.out
    assert contents(again.folder) == contents(RUNS / "finished")


@pytest.mark.parametrize("name", second.FINISHED)
def test_a_finished_run_of_the_second_release_is_skipped_and_scored_again(cli, old_run, name):
    again = cli(*second.FINISHED[name], steps=None, folder=old_run(name, V2))
    assert again.status == 0 and "skipped" in again.out
    assert contents(again.folder) == contents(SECOND_RUNS / name)
    scored = cli("eval", str(again.folder))
    assert scored.summary()["test/loss"] == pytest.approx(again.summary()["test/loss"], rel=2e-4), scored.err


@pytest.mark.parametrize("name", second.PLANS)
def test_a_plan_gives_the_run_that_it_gave(cli, name):
    shutil.copytree(SECOND_RUNS / "float", "runs/float")  # a plan under a budget starts from it
    run = cli("--config-dir", str(V2.folder / "plans"), f"experiment={name}", steps=None)
    assert run.status == 0, run.err
    then = SECOND_RUNS / f"planned_{name}"
    now, released = (load_sites(folder)[["path", "tag", "codec"]].to_numpy().tolist() for folder in (run.folder, then))
    assert now == released != []


@pytest.mark.parametrize("name", INTERRUPTED | second.INTERRUPTED)
def test_an_interrupted_run_goes_on_to_its_end(cli, old_run, name):
    release, checkpoint = V1 if name in INTERRUPTED else V2, "checkpoint_2.pt" if name == "qat" else "checkpoint.pt"
    cut, unbroken = release.folder / "runs" / name, release.folder / "runs" / f"{name}_unbroken"
    resumed = cli(*(INTERRUPTED | second.INTERRUPTED)[name], steps=None, folder=old_run(name, release))
    assert (resumed.status, resumed.summary()["status"]) == (0, "finished"), resumed.err
    assert "checkpoint at step" in resumed.out
    assert load_runs(resumed.folder)["run"].item() == load_runs(cut)["run"].item()
    assert resumed.rows()[: len(rows(cut))] == rows(cut)

    for key in ("step", "epoch", "train/lr", "train/loss", "val/loss"):
        now, then = ([row[key] for row in own if key in row] for own in (resumed.rows(), rows(unbroken)))
        assert now == pytest.approx(then, rel=2e-3), key
    summary = json.loads((unbroken / "summary.json").read_text())
    for key in [key for key in summary if key.endswith(("/loss", "/orig_size"))]:
        assert resumed.summary()[key] == pytest.approx(summary[key], rel=2e-3), key
    # Another CPU tips a few roundings. Losing the optimizer's state would change the whole of the way that is left.
    way_left = torch.dist(weights(cut / checkpoint), weights(unbroken / "model.pt"))
    for file in unbroken.glob("model*.pt"):
        assert torch.dist(weights(resumed.folder / file.name), weights(file)) < way_left / 10, file.name


def test_a_finished_run_trains_for_longer_in_a_new_folder(cli, old_run):
    source = old_run("finished")
    longer = cli(*FINISHED, "trainer.epochs=3", f"trainer.resume={source}", steps=None)
    assert (longer.status, longer.summary()["step"]) == (0, 12), longer.err
    assert longer.rows()[: len(rows(source))] == rows(source)
    assert longer.rows()[-1]["val/loss"] < rows(source)[-1]["val/loss"]


def test_a_runs_model_is_the_start_of_another(cli, old_run):
    source = old_run("finished")
    run = cli(*SMALL, "method=ptq", f"method.checkpoint={source}")
    assert run.status == 0, run.err
    assert torch.equal(weights(run.folder / "model_float.pt"), weights(source / "model.pt"))


SCORED = [RUNS / name for name in ("finished", "packed_unbroken", "qat_unbroken")]
SCORED += [SECOND_RUNS / name for name in (*second.FINISHED, "fused_unbroken", "recipe_unbroken", "planned_budget")]


@pytest.mark.parametrize("folder", SCORED, ids=lambda folder: folder.name)
def test_a_runs_model_loads_as_it_was_scored(folder, monkeypatch):
    monkeypatch.chdir(folder.parent.parent)  # an evaluation borrows the weights of runs/float
    run, (inputs, targets) = qgrad.load_run(folder), digits(limit=128).test.tensors
    with torch.no_grad():
        loss = nn.functional.cross_entropy(torch.cat([run.model(x) for x in inputs.split(32)]), targets).item()
    assert loss == pytest.approx(json.loads((folder / "summary.json").read_text())["test/loss"], rel=2e-4)
    assert run.prepare(torch.zeros(8, 8)).unique().item() == inputs.min().item()


def test_a_runs_config_runs_again(cli, old_run):
    again = cli("--config-path", str(old_run("finished")), steps=None, logger=None)
    assert (again.status, again.summary()["step"]) == (0, 8), again.err


def test_a_runs_weight_files_hold_its_weights():
    state = torch.load(RUNS / "finished/model.pt", weights_only=True)["state_dict"]
    model = nn.ModuleDict({"fc1": nn.Linear(64, 6), "fc": nn.Linear(6, 10)})
    qgrad.load_packed(model, RUNS / "finished/model.safetensors")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with np.load(RUNS / "finished/integers.npz") as arrays:
        assert np.array_equal(arrays["fc.weight.codes"] * arrays["fc.weight.scale"], state["fc.weight"])


def test_an_old_sweep_grows_and_its_seeds_are_pooled(cli, old_run):
    sweep = cli("-m", "seed=0,1", *SWEEP, steps=None, folder=old_run("sweep"))
    assert sweep.status == 0 and sweep.out.count("skipped") == 2, sweep.err
    for job in "01":
        assert contents(sweep.folder / job) == contents(RUNS / "sweep" / job)

    runs = load_runs(sweep.folder)
    table = aggregate(runs)
    assert list(runs["seed"]) == [0, 0, 1, 1]
    assert table[["label", "finished"]].to_numpy().tolist() == [["quantizer=fixed16", 2], ["quantizer=fp8", 2]]
    assert table["val/loss"][0] == pytest.approx((sweep.summary("0")["val/loss"] + sweep.summary("2")["val/loss"]) / 2)

    report = cli("report", str(sweep.folder))
    assert report.status == 0 and (sweep.folder / "report.html").exists()
    assert [report.out.count(label) for label in table["label"]] == [1, 1]
