"""Runs the jobs of one command line through Hydra."""

import dataclasses
import functools
import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from qgrad.analysis.findings.verdict import alarm
from qgrad.common.files import is_out_of_room
from qgrad.common.overrides import path_override
from qgrad.config import gpus, search, sweep
from qgrad.config.building.job import build_job
from qgrad.config.compose import CONFIG_MODULE
from qgrad.config.imports import load_entry_points, load_imports
from qgrad.config.resolve import build_choice, resolve
from qgrad.config.sweeps import job_folders
from qgrad.errors import SettingError, check_whole
from qgrad.training.console import describe_result, plain_warnings
from qgrad.training.job import Job, describe_error, record_failure, run_job
from qgrad.training.machine import ranks
from qgrad.training.records.folder import FolderTaken, final_summary, run_id
from qgrad.training.records.logs import Logger, Run


class JobFailed(Exception):
    """A job of a sweep failed, and has already said why."""


def launch(arguments: list[str], config_name: str = "config") -> None:
    """Hand the command line to Hydra."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv = ["qgrad", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise its errors rather than print them
    visible_gpus = os.environ.get(gpus.VISIBLE)

    def job(composed: DictConfig) -> search.Outcome:
        return _job(composed, visible_gpus)

    try:
        with ranks.joined(), sweep.summing_up() as went_well, _older_objects_set_aside():
            hydra.main(f"pkg://{CONFIG_MODULE}", config_name, version_base="1.3")(job)()
        if not all(went_well):
            raise JobFailed
    except sweep.Abort as abort:
        raise abort.args[0] from abort.args[0].__cause__
    finally:
        sys.argv = argv
        if full_error is None:
            del os.environ["HYDRA_FULL_ERROR"]


@contextmanager
def _older_objects_set_aside() -> Iterator[None]:
    """Keep the collection after each job from walking all that was imported, which can outlast a short job."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _job(composed: DictConfig, visible_gpus: str | None) -> search.Outcome:
    """One job, in whichever process the launcher has put it."""
    context = HydraConfig.get()
    runtime: Any = OmegaConf.to_container(context.runtime)  # real paths, in which ${ is no interpolation
    own_folder = Path(runtime["output_dir"])
    folder = given_folder = ranks.gather(own_folder)[0]  # its name may hold the time, which differs between ranks
    overrides: Any = OmegaConf.to_container(context.overrides.task)  # as typed, with no interpolation
    is_sweep = context.mode == RunMode.MULTIRUN
    sweep_folder = ranks.gather(Path(runtime["cwd"], context.sweep.dir).resolve())[0]
    note = sweep.JobNote(sweep_folder, context.job.num, overrides) if is_sweep else None
    directions = search.directions_of(context.sweeper) if is_sweep else []
    try:
        with plain_warnings():
            _warn_of_unused_folder(context.overrides.hydra, is_sweep)
            config = resolve(composed, overrides)
            search.check_objectives(config["objectives"], directions)
            if note is not None and given_folder.resolve() == sweep_folder / str(
                context.job.num
            ):  # not one that the user has named
                folder = ranks.on_first(lambda: job_folders.folder_for(config, sweep_folder, context.job.num))
                note.move_to(folder)
            trainer, launcher = config["trainer"], context.launcher if is_sweep else {}
            number, locks = context.job.num if is_sweep else 0, sweep.scratch_folder(sweep_folder)
            with (
                gpus.placed(trainer.get("device", "auto"), launcher, visible_gpus, locks, number),
                _threads(trainer.get("threads"), launcher),
            ):
                summary = _train(config, overrides, folder, sweep_folder if is_sweep else None, note)
            return search.outcome(config["objectives"], summary, directions)
    except KeyboardInterrupt:
        key, place = ("hydra.sweep.dir", sweep_folder) if is_sweep else ("hydra.run.dir", folder)
        ranks.say(f"To go on, run the same command with {path_override(key, place)}", file=sys.stderr)
        raise
    except Exception as error:
        # Another rank may be waiting for this one, and only a bad setting is sure to reach them all.
        is_hopeless = isinstance(error, search.BadObjectives)  # every later trial would fail alike
        if note is None or is_hopeless or (ranks.count() > 1 and not isinstance(error, SettingError)):
            raise sweep.Abort(error) from None
        # Hydra would show only the first failure, and only when the sweep ends.
        is_plain = isinstance(error, SettingError) or is_out_of_room(error)
        ranks.say(f"error: {error}" if is_plain else traceback.format_exc(), file=sys.stderr)
        note.is_refused = isinstance(error, FolderTaken)
        if not note.write({"status": "failed", "error": describe_error(error)}):
            raise JobFailed from None
        return search.worst(directions)
    finally:
        is_anothers = own_folder != folder and job_folders.is_taken(own_folder)
        if (own_folder != given_folder or not ranks.index()) and not is_anothers:
            with suppress(OSError):
                own_folder.rmdir()  # only if no run began in it
        if is_sweep:
            gc.collect()  # a model is full of cycles, and would otherwise outlive several later jobs


def _warn_of_unused_folder(overrides: Iterable[str], is_sweep: bool) -> None:
    keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    used, unused = ("hydra.sweep.dir", "hydra.run.dir") if is_sweep else ("hydra.run.dir", "hydra.sweep.dir")
    if unused in keys and used not in keys:
        kind = "a sweep" if is_sweep else "a run without -m"
        warnings.warn(f"{unused} has no effect on {kind}, which starts in a new folder. Use {used}.", stacklevel=1)


def run_alone(
    config: dict[str, Any], names: list[str], folder: Path, adapt: Callable[[Job], Job] | None = None
) -> dict[str, Any]:
    """Run a resolved config in this process, in the group of the folder's parent. `adapt` may change the built job."""
    folder.mkdir(parents=True, exist_ok=True)
    with _threads(config["trainer"].get("threads"), {}):
        summary = _train(config, names, folder.resolve(), folder.resolve().parent, None, adapt)
    gc.collect()
    return summary


def _train(
    config: dict[str, Any],
    overrides: list[str],
    folder: Path,
    sweep_folder: Path | None,
    note: sweep.JobNote | None,
    adapt: Callable[[Job], Job] | None = None,
) -> dict[str, Any]:
    # A first look, to spare loading the data. `run_job` looks again once it holds the folder.
    summary = ranks.on_first(lambda: final_summary(folder, config))
    if summary is not None:
        ranks.say(f"This run has already ended, so it is skipped. {describe_result(summary, folder)}")
    else:
        group = None if sweep_folder is None else f"{sweep_folder.parent.name}/{sweep_folder.name}"
        make_run = functools.partial(Run, folder, ",".join(overrides) or "defaults", group)
        identity = ranks.on_first(lambda: run_id(folder, config))
        try:
            load_entry_points()
            load_imports(config["imports"])
            job, codecs = build_job(config)
        except Exception as error:
            if note is not None:  # nobody is watching a sweep's terminal
                with suppress(SettingError):
                    record_failure(run := make_run(config, identity), error, functools.partial(_start_logger, run))
            raise
        run = make_run(config | {"codecs": codecs}, identity)
        ranks.say(job.sites, end="\n\n")
        summary = run_job(job if adapt is None else adapt(job), run, functools.partial(_start_logger, run))
        ranks.say(describe_result(summary, folder))
        if not ranks.index() and (finding := alarm(folder)) is not None:
            ranks.say(f"\n{finding}")
    if note is not None:
        note.write(summary)
    return summary


def _start_logger(run: Run) -> Logger:
    # Another attempt may have begun the run while this one was built, and the folder has the id that counts.
    return build_choice(run.config, "logger", run=dataclasses.replace(run, id=run_id(run.folder, run.config)))


@contextmanager
def _threads(wanted: int | None, launcher: Mapping[str, Any]) -> Iterator[None]:
    """Jobs that joblib runs side by side share the cores out, unless the user has named a number."""
    if wanted is None and "joblib" in launcher.get("_target_", "") and launcher["n_jobs"] != 1:
        import joblib

        wanted = max(1, joblib.cpu_count() // joblib.effective_n_jobs(launcher["n_jobs"]))
    before = torch.get_num_threads()
    if wanted is not None:
        check_whole("trainer.threads", wanted, 1)
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted is not None:
            torch.set_num_threads(before)
