"""`qgrad eval DIR`: the run's settings take the place of the defaults, so overrides and sweeps work as ever."""

import os
import warnings
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from qgrad import registry
from qgrad.common.overrides import quoted
from qgrad.config.building.origin import BITS_KEYS
from qgrad.config.compose import COMPOSITION_ERRORS, explain, prepare
from qgrad.config.imports import load_imports
from qgrad.config.launch import launch
from qgrad.config.schema import schema_of
from qgrad.config.stored.scoring import scoring_config
from qgrad.config.user_files import CONFIG_MODULE, literal
from qgrad.errors import SettingError, within
from qgrad.training.machine import ranks
from qgrad.training.methods import Evaluation
from qgrad.training.records.folder import read_record

_PRIMARY, _CHOICE = "_evaluation", "_of_the_run"
_REGISTERED = ("model", "data", "optimizer", "scheduler", "logger")


def evaluate(path: Path, arguments: Sequence[str], overrides: Sequence[str], config_dir: str | None = None) -> None:
    """Score the run at `path` under `overrides`, which are among Hydra's `arguments`."""
    keys = {override.lstrip("+~").partition("=")[0] for override in overrides}
    if "method" in keys:
        raise SettingError(f"qgrad eval has its own method. For another, run qgrad with method.checkpoint={path}.")
    config, note = scoring_config(path)
    if "imports" not in keys:
        load_imports(config["imports"])
    prepare(overrides, config_dir)
    if registry.lookup("method", "eval") is not Evaluation:
        raise SettingError("Your own method named 'eval' hides the one that qgrad eval needs. Rename it.")
    if not note.follows_config:
        warnings.warn(
            f"The method of the run in {path} gave its model other quantizers than its config says. It is scored "
            "with those of the config.",
            stacklevel=1,
        )
    if any(key.partition(".")[0] in ("quantizer", "experiment") and key != "quantizer.estimator" for key in keys):
        config["method"] |= dict.fromkeys(BITS_KEYS)  # codecs come from one or the other
    _match_machine(config, path, is_alone=not keys & {"launcher", "hydra/launcher"})

    own, checkpoint = ["method=eval"], config["method"].pop("checkpoint")
    if checkpoint is not None and "method.checkpoint" not in keys:
        own.append(f"method.checkpoint={quoted(checkpoint)}")
    at = arguments.index(overrides[0]) if overrides else len(arguments)  # argparse wants all overrides in a row
    try:
        _store(config, keys)
        launch([*arguments[:at], *own, *arguments[at:]], _PRIMARY)
    except COMPOSITION_ERRORS as error:
        kinds = [f"{group}={config[group]['kind']}" for group in _REGISTERED if group not in keys]
        raise explain(error, [*kinds, own[0], *overrides]) from None
    finally:
        _forget()


def _match_machine(config: dict[str, Any], path: Path, is_alone: bool) -> None:
    """The last bits of a score depend on the threads, and its random bits on the ranks."""
    machine = read_record((path if path.is_dir() else path.parent) / "run.json")
    threads = machine.get("threads") or torch.get_num_threads()
    is_other = threads != torch.get_num_threads() and threads <= (os.cpu_count() or 1)
    if is_alone and is_other and config["trainer"].get("threads") is None:
        config["trainer"]["threads"] = threads
    if machine.get("ranks", 1) > 1 and "WORLD_SIZE" not in os.environ:
        ranks.say(f"The run was scored on {machine['ranks']} ranks. Here a stochastic codec draws other bits.")


def _store(config: dict[str, Any], overridden: set[str]) -> None:
    """Give Hydra a copy of the usual primary config, whose default choices are the run's."""
    store, config = ConfigStore.instance(), literal(config)
    primary = yaml.safe_load((resources.files(CONFIG_MODULE) / "config.yaml").read_text(encoding="utf-8"))
    if config["logger"].get("kind") == "wandb":
        config["logger"] |= {"name": None, "group": None}
    groups = [group for group in (*_REGISTERED, "quantizer", "policy") if group not in overridden]
    for group in groups:
        node = config[group]
        if group in _REGISTERED:  # typed, and with any setting that the constructor has gained since
            with within(f"The run's {group}"):
                kind, settings = registry.kind_and_settings(group, node)
                supplied = registry.supplied_to(group, constructor := registry.lookup(group, kind))
                registry.check_settings(constructor, settings, supplied)
            node = OmegaConf.merge(schema_of(constructor, supplied, kind), settings)
        store.store(_CHOICE, node, group=group)
    rest = {key: config[key] for key in ("seed", "imports", "trainer", "method")}
    store.store(_CHOICE, rest, package="_global_")
    defaults = [
        {group: _CHOICE} if isinstance(entry, dict) and (group := next(iter(entry))) in groups else entry
        for entry in primary["defaults"]
    ]
    defaults.insert(defaults.index({"launcher": None}), _CHOICE)  # before any overlay
    store.store(_PRIMARY, primary | {"defaults": defaults})


def _forget() -> None:
    """Or a later command in this process would list the run's settings among its choices."""
    repo = ConfigStore.instance().repo
    for node in (repo, *(child for child in repo.values() if isinstance(child, dict))):
        for name in (_PRIMARY, _CHOICE):
            node.pop(f"{name}.yaml", None)
    for name in [name for name, child in repo.items() if child == {}]:
        del repo[name]
