"""`qgrad plan DIR --budget`: formats for the weights of a finished run."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from qgrad.config.building.job import build_job, layers_as_built
from qgrad.config.imports import load_imports
from qgrad.config.plans.files import write_experiment
from qgrad.config.plans.layout import Config, key_for, spelled
from qgrad.config.stored.scoring import scoring_config
from qgrad.errors import SettingError
from qgrad.planning.budget import BudgetPlan, plan_budget
from qgrad.tasks.batches import call
from qgrad.tasks.objectives import training_loss
from qgrad.training.session import Session
from qgrad.training.trainer import Trainer

_BATCHES = 16


def plan_trained(task: Sequence[str], budget: float, formats: str | None, path: Path, origin: str) -> BudgetPlan:
    """Plan, and write an experiment file that scores the run's weights under the plan."""
    if not formats:
        raise SettingError("--budget needs the formats to choose among, as in --formats int3@64,int4@64,int8@64.")
    if len(task) != 1:
        raise SettingError("--budget takes one finished run's folder, and no overrides. Train the model first.")
    config = _in_float(scoring_config(Path(task[0]).expanduser())[0])
    load_imports(config["imports"])
    with redirect_stdout(io.StringIO()):
        job, _ = build_job(config)
    layers, trainer = layers_as_built(config, job), Trainer(job.data, job.settings, job.seed)
    session = Session(job.parts, trainer, path.parent)
    session.quantize()  # which only replaces and folds
    batches = [batch for batch, _ in zip(trainer.training_batches(), range(_BATCHES), strict=False)]

    def loss(model: nn.Module) -> Tensor:
        return torch.stack([training_loss(job.data.objective, call(model, x), y) for x, y in batches]).mean()

    def validation_loss(model: nn.Module) -> float:
        return trainer.evaluate(model, "val")["val/loss"]

    plan = plan_budget(session.model, budget, [name.strip() for name in formats.split(",")], loss, validation_loss)
    config |= {"policy": config["policy"] | {"rules": _rules(plan)}, "planned_for": layers}
    write_experiment(config, path, [origin, *plan.remarks])
    return plan


def _in_float(config: Config) -> Config:
    roles = dict.fromkeys(("weight", "bias", "input", "output"))
    return config | {
        "quantizer": {"forward": None, "backward": None},
        "policy": config["policy"] | {"default": roles, "rules": {}},
        "method": {key: config["method"][key] for key in ("kind", "checkpoint")},
    }


def _rules(plan: BudgetPlan) -> Config:
    rules: Config = {}
    for path, own in plan.formats.items():
        named = {name: spelled(codec) for name, codec in own.items()}
        rules[key_for(path, rules)] = {"match": path, **(named if list(named) == ["weight"] else {"parameters": named})}
    return rules
