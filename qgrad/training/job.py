"""One run from start to end: whatever happens, its folder and its logger learn the outcome."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from qgrad.errors import SettingError
from qgrad.run_format import FORMAT_VERSION
from qgrad.tasks.data import Data
from qgrad.tasks.trained_on import TrainedOn
from qgrad.training.machine import ranks
from qgrad.training.machine.determinism import deterministic
from qgrad.training.machine.devices import as_current, card_name
from qgrad.training.machine.memory import peak_bytes, reset_peak
from qgrad.training.machine.randomness import aside, seed_all
from qgrad.training.machine.signals import terminate_as_interrupt
from qgrad.training.machine.tf32 import using_tf32
from qgrad.training.methods import Method
from qgrad.training.records.base_weights import save_record
from qgrad.training.records.checkpoints import checkpoints_in
from qgrad.training.records.folder import FolderLogger, claimed, final_summary
from qgrad.training.records.logs import Expendable, Logger, Run, storable
from qgrad.training.records.model_files import kept_files
from qgrad.training.records.preprocessing_files import save_preprocessing
from qgrad.training.session import Parts, Session
from qgrad.training.settings import TrainerSettings
from qgrad.training.trainer import Diverged, Trainer


@dataclass(frozen=True)
class Job:
    """The built parts of a run."""

    parts: Parts
    method: Method
    data: Data
    settings: TrainerSettings
    seed: int
    sites: str
    """The tables of what the model and the optimizer will quantize."""


def run_job(job: Job, run: Run, start_logger: Callable[[], Logger]) -> dict[str, Any]:
    """Run the method, score its model, and return the summary. A failure or an interrupt is recorded, then raised."""
    with ExitStack() as claim:
        ranks.on_first(lambda: claim.enter_context(claimed(run.folder)))
        # Only what is seen under the lock holds: another job may have used the folder while this one was built.
        if (summary := ranks.on_first(lambda: final_summary(run.folder, run.config))) is not None:
            ranks.say("This run has ended in another process meanwhile, so it is skipped.")
            return summary
        summary = _run_claimed(job, run, start_logger)
        # Not before the summary says that the run has ended, or a crash would lose it all.
        if "checkpoint" not in kept_files(job.settings.keep, job.method.trains) and not ranks.index():
            for path in checkpoints_in(run.folder):
                path.unlink()
        return summary


def _run_claimed(job: Job, run: Run, start_logger: Callable[[], Logger]) -> dict[str, Any]:
    loggers: list[Logger] = []
    trainer = Trainer(job.data, job.settings, job.seed, loggers, run.folder, job.parts.base)
    outcome = {"status": "interrupted"}
    reset_peak(trainer.device)

    def results() -> tuple[dict[str, Any], list[dict[str, Any]]]:
        progress = {"format_version": FORMAT_VERSION, **outcome, "step": trainer.step, "epoch": trainer.epoch}
        peak = {"memory/peak_bytes": peak_bytes(trainer.device)}
        summary = storable(progress | trainer.scores | trainer.meter.summary() | peak)
        return summary, [storable(row) for row in trainer.meter.by_site()]

    with (
        terminate_as_interrupt(),
        _computing_on(trainer.device, job.settings),
        _recording(run, trainer.device, job.settings.resume, loggers, results) as earlier,
    ):
        try:
            ranks.on_first(lambda: loggers.append(Expendable(start_logger(), earlier)))
            with aside(trainer.device, job.seed):  # a data set may draw when it is asked for an example
                ranks.on_first(lambda: save_preprocessing(TrainedOn.of(job.data), run.folder))
            if (base := job.parts.base) is not None and not job.method.trains:
                ranks.on_first(lambda: save_record(base, run.folder))
            if ranks.index():  # the weights are alike by now; dropout and rounding must not be
                seed_all(job.seed, ranks.index())
            session = Session(job.parts, trainer, run.folder)
            job.method.run(session)
            session.finish()
            outcome["status"] = "finished"
        except Diverged:
            outcome["status"] = "diverged"
        except Exception as error:
            outcome.update(status="failed", error=describe_error(error))
            raise
    return results()[0]


def record_failure(run: Run, error: Exception, start_logger: Callable[[], Logger]) -> None:
    """Leave a failed run for a job that could not be built, unless the folder holds an earlier attempt."""
    if ranks.count() > 1:
        return
    loggers: list[Logger] = []
    summary = {"format_version": FORMAT_VERSION, "status": "failed", "error": describe_error(error), "step": 0}
    with claimed(run.folder):
        if not (run.folder / "config.yaml").exists():
            with _recording(run, None, None, loggers, lambda: (summary, [])):
                loggers.append(Expendable(start_logger()))


def describe_error(error: Exception) -> str:
    """An error in one line."""
    return " ".join((str(error) if isinstance(error, SettingError) else f"{type(error).__name__}: {error}").split())


@contextmanager
def _computing_on(device: torch.device, settings: TrainerSettings) -> Iterator[None]:
    """Set torch's global switches for one job, so that neither a sweep's next job nor a caller inherits them."""
    if device.type != "cpu":
        name = card_name(device)
        ranks.say(f"Training on {device}{f' ({name})' if name else ''}.")
    with (
        as_current(device),
        using_tf32(settings.tf32, device),
        deterministic(device) if settings.deterministic else nullcontext(),
    ):
        yield


@contextmanager
def _recording(
    run: Run, device: torch.device | None, resume: str | None, loggers: list[Logger], results: Callable[[], Any]
) -> Iterator[list[dict[str, Any]]]:
    """Open the claimed folder on rank 0 and yield its earlier rows. At the end, give every logger the `results`."""
    earlier: list[dict[str, Any]] = []

    def open_folder() -> None:
        folder = FolderLogger(run, resume, device)
        loggers.append(folder)
        earlier.extend(folder.earlier)
        if folder.step:
            print(f"Going on from the checkpoint at step {folder.step}.", flush=True)

    ranks.on_first(open_folder)
    try:
        yield earlier
    finally:
        summary, sites = results()
        with ExitStack() as finishing:  # the folder first, and each even if another fails
            for logger in reversed(loggers):
                finishing.callback(logger.finish, summary, sites)
