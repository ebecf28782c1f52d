"""`qgrad plan --bits` and `--within`: formats for training, from ordinary runs in a folder of their own."""

import io
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from qgrad.codecs import Codec
from qgrad.config.building.job import build_job, layers_as_built
from qgrad.config.compose import compose
from qgrad.config.imports import load_imports
from qgrad.config.launch import run_alone
from qgrad.config.plans.files import write_experiment
from qgrad.config.plans.layout import CODEC_KEYS, Config, Layout, in_float
from qgrad.config.resolve import assignments, resolve
from qgrad.errors import SettingError
from qgrad.planning.effects import measure_effects
from qgrad.planning.fitting import Bits, widths_of
from qgrad.planning.journal import Journal, digest
from qgrad.planning.plan import Plan
from qgrad.planning.profile import Place, Profile, Profiler
from qgrad.planning.search import MEASURED_BITS, SEEDS, Search, check_request
from qgrad.tasks.batches import call
from qgrad.tasks.objectives import training_loss
from qgrad.training.job import Job
from qgrad.training.trainer import Trainer

_ALL_OF_TRAINING = (
    *("policy.default.weight=null", "policy.default.bias=null"),
    *("updates.weights=forward", "updates.grads=backward", "buffers=follow"),
)
_PLACING = ("policy.default", "policy.rules", "buffers", *(f"updates.{key}" for key in CODEC_KEYS))


def _config_to_plan(overrides: Sequence[str], config_dir: str | None) -> Config:
    """Unless the overrides say where formats go, they go everywhere; unless they say which, they are stochastic."""
    config, usual = (resolve(compose(each, config_dir), each) for each in (overrides, []))
    keys = [key for key, _ in assignments(overrides)]

    def places(config: Config) -> list[Any]:
        policy, updates = config["policy"], config["updates"]
        coding = [key for group in (updates.get("groups") or {}).values() for key in group if key in CODEC_KEYS]
        return [policy.get("default"), policy.get("rules"), config["buffers"], *map(updates.get, CODEC_KEYS), coding]

    more: list[str] = []
    if places(config) == places(usual) and not any(k in ("policy", "updates") or k.startswith(_PLACING) for k in keys):
        more += _ALL_OF_TRAINING
    names_formats = config["quantizer"] != usual["quantizer"] or any(key.startswith("quantizer") for key in keys)
    if not names_formats and not config["policy"].get("integer_inference"):  # which must be able to repeat its results
        more.append("quantizer.forward.rounding=stochastic")
    config = resolve(compose(given := [*overrides, *more], config_dir), given)
    if config["method"]["kind"] != "train":
        raise SettingError("--bits and --within plan formats for method=train. For a trained model, use --budget.")
    if config["policy"].get("schedule") or config["trainer"]["resume"]:
        raise SettingError("A plan is for one whole run in one set of formats. Drop policy.schedule or trainer.resume.")
    if config["trainer"]["loss_scale"] == "dynamic":
        raise SettingError(
            "A dynamic loss scale would move the gradients from their planned ranges. Give trainer.loss_scale a number."
        )
    return config


class Planner:
    """Plans one task. A run that its folder already holds is not repeated."""

    def __init__(self, overrides: Sequence[str], config_dir: str | None, folder: Path) -> None:
        self._folder, self._journal = folder, Journal(folder / "journal.json")
        config = _config_to_plan(overrides, config_dir)
        load_imports(config["imports"])
        job, _ = build_job(config)
        self._config: Config = config | {"planned_for": layers_as_built(config, job)}
        self._layout = Layout(self._config, job.parts)
        if not self._layout.templates:
            raise SettingError(
                "There is nothing to plan: no weight, input, output, gradient or buffer is in unscaled fixed point or "
                "in a narrow minifloat. A format with a scale finds its own range."
            )

    def by_bits(self, bits: Bits) -> Plan:
        """From one float run."""
        widths_of(bits, self._layout.templates)  # a role that is not there must not cost a run
        profile, _, _ = self._profile(with_effects=False)
        templates = self._templates(profile)
        return self._with_kept(Plan.fit(profile, templates, widths_of(bits, templates)))

    def within(self, tolerance: float, runs: int) -> Plan:
        """By a search."""
        check_request(tolerance, runs)
        profile, effects, first = self._profile(with_effects=True)
        summaries = [first, *(self._in_float(number) for number in range(1, SEEDS))]
        key = "val/accuracy" if "val/accuracy" in first and "val/perplexity" not in first else "val/loss"

        def score(summary: Mapping[str, Any]) -> float:
            if summary["status"] != "finished" or summary.get(key) is None:
                return math.nan
            if key == "val/loss" and summary[key] <= 0:
                raise SettingError("--within is in per cent of the validation loss, which must then be positive.")
            return 100 * summary[key] if key == "val/accuracy" else -100 * math.log(summary[key])

        search = Search(
            *(profile, self._templates(profile), effects, [score(summary) for summary in summaries]),
            *(lambda plan, number: score(self._under(plan, number)), tolerance, runs),
            unit=" points" if key == "val/accuracy" else "% in the loss",
            say=lambda line: print(line, flush=True),
        )
        return self._with_kept(search.run())

    def write(self, plan: Plan, path: Path, remarks: Sequence[str] = ()) -> None:
        """The experiment file."""
        write_experiment(self._layout.with_formats(plan.formats), path, remarks)

    def _templates(self, profile: Profile) -> dict[Place, Codec]:
        """A tensor that the float run never had, such as a frozen weight's gradient, needs no range."""
        return {place: like for place, like in self._layout.templates.items() if place in profile}

    def _with_kept(self, plan: Plan) -> Plan:
        if not (kept := list(dict.fromkeys(self._layout.kept))):
            return plan
        some = ", ".join(kept[:4]) + f" and {len(kept) - 4} more" * (len(kept) > 4)
        return replace(plan, remarks=[*plan.remarks, f"These keep the config's formats, and are not counted: {some}."])

    def _run(self, name: str, config: Config, adapt: Callable[[Job], Job] | None = None) -> dict[str, Any]:
        with redirect_stdout(io.StringIO()):  # its tables would bury the search's own lines
            return run_alone(config, [f"plan={name}", f"seed={config['seed']}"], self._place(name, config), adapt)

    def _place(self, name: str, config: Config) -> Path:
        return self._folder / f"{name}-{digest(config)}"

    def _in_float(self, number: int) -> dict[str, Any]:
        print(f"run {number + 1}: float, with another seed", flush=True)
        return self._run("float", in_float(self._config) | {"seed": self._config["seed"] + number})

    def _under(self, plan: Plan, number: int) -> dict[str, Any]:
        """By way of a file, so that what is checked is what will be written."""
        self.write(plan, self._folder / "conf" / "experiment" / "candidate.yaml")
        overrides = ["experiment=candidate", f"seed={self._config['seed'] + number}"]
        return self._run("try", resolve(compose(overrides, str(self._folder / "conf")), overrides))

    def _profile(self, with_effects: bool) -> tuple[Profile, dict[Place, float], Any]:
        config, templates = in_float(self._config), self._layout.templates
        name = f"profile{digest([with_effects, [[*place, str(like)] for place, like in templates.items()]])[:4]}"
        watched: list[tuple[Job, Profiler]] = []

        def adapt(job: Job) -> Job:
            def make_optimizer(model: nn.Module, lr: float | None, is_float: bool) -> Optimizer:
                optimizer = job.parts.make_optimizer(model, lr, is_float)
                watched.append((job, Profiler(model, optimizer, {place.path for place in templates})))
                return optimizer

            return replace(job, parts=replace(job.parts, make_optimizer=make_optimizer))

        def measure() -> tuple[Profile, Mapping[Place, float], Any]:
            shutil.rmtree(self._place(name, config), ignore_errors=True)  # a profile needs the run from its start
            summary = self._run(name, config, adapt)
            if summary["status"] != "finished":
                raise SettingError(f"The float run diverged at step {summary['step']}, so there is nothing to plan.")
            job, profiler = watched[0]
            profile = profiler.finish()
            validation = {key: value for key, value in summary.items() if key.startswith(("val/", "status"))}
            return profile, self._effects(job, profiler, profile) if with_effects else {}, validation

        print("run 1: float, profiled", flush=True)
        return self._journal.recall_profile(self._place(name, config).name, measure)

    def _effects(self, job: Job, profiler: Profiler, profile: Profile) -> dict[Place, float]:
        templates = self._templates(profile)
        formats = Plan.fit(profile, templates, widths_of(MEASURED_BITS, templates)).formats
        inputs, targets = next(Trainer(job.data, job.settings, job.seed).training_batches())
        size = len(targets) if job.settings.reduction == "sum" else 1 / job.settings.accumulate

        def loss(model: nn.Module) -> Any:
            return training_loss(job.data.objective, call(model, inputs), targets) * size

        return measure_effects(profiler.model, profiler.optimizer, loss, formats, float(job.settings.loss_scale))
