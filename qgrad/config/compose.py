"""Composes configs with Hydra, and puts its errors into plain words."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qgrad.common.overrides import quoted
from qgrad.config.gpus import register_resolvers
from qgrad.config.imports import load_entry_points, load_imports
from qgrad.config.resolve import ROOT_KEYS, assignments, check_slots
from qgrad.config.schema import SECTIONS, store_schemas
from qgrad.config.user_files import CONFIG_MODULE, OwnChoices, check_names, choices_in, imports_in, install_source
from qgrad.errors import SettingError, choices

_EXTRAS = {"joblib": "joblib", "submitit_slurm": "submitit", "submitit_local": "submitit", "optuna": "optuna"}
_OPEN_MAPPINGS = ("policy.rules", "policy.replace", "policy.schedule", "updates.groups")
COMPOSITION_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError)


def prepare(overrides: Sequence[str], config_dir: str | None = None) -> None:
    """Load plug-ins and the files that `imports` names, then give Hydra the schemas."""
    load_entry_points()
    for _, names in assignments([override for override in overrides if override.lstrip("+").startswith("imports=")]):
        if not isinstance(names, list):
            raise SettingError(
                f"imports takes one list, as in imports=[{names if isinstance(names, str) else 'a.py,b.py'}]."
            )
        load_imports(names)
    OwnChoices().find_in(config_dir)
    if config_dir is not None:
        folder, pairs = Path(config_dir), (override.lstrip("+").partition("=") for override in overrides)
        chosen = [(key, name) for key, _, names in pairs for name in names.split(",") if re.fullmatch(r"[\w/-]+", name)]
        chosen = [choice for pair in chosen for choice in choices_in(folder, *pair)]
        for choice in chosen:
            load_imports(imports_in(folder, *choice))
        check_names(folder, chosen)
    install_source()
    store_schemas()
    register_resolvers()


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """The config of one job."""
    GlobalHydra.instance().clear()
    search = [f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).resolve()}')}]"] if config_dir else []
    with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        return hydra.compose("config", [*overrides, *search])


def warn_of_overlays(overrides: Sequence[str], config_dir: str | None = None) -> None:
    """Hydra lays an experiment's own keys over a preset, even over one that the command line chose."""
    pairs = [override.lstrip("+").partition("=")[::2] for override in overrides]
    chosen = [(key, name) for key, names in pairs for name in names.split(",")]
    experiments = [f"{key}={name}" for key, name in chosen if key == "experiment"]
    for experiment, (group, name) in itertools.product(experiments, [pair for pair in chosen if pair[0] in SECTIONS]):
        with suppress(*COMPOSITION_ERRORS):  # the run itself will say what is wrong
            alone, overlaid = (
                dict(_leaves(OmegaConf.to_container(compose([*more, f"{group}={name}"], config_dir)[group]), group))
                for more in ([], [experiment])
            )
            keys = [key for key, value in overlaid.items() if value != alone.get(key, MISSING)]
            if keys := [
                key for key in keys if not any(own != group and f"{key}.".startswith(f"{own}.") for own, _ in pairs)
            ]:
                warnings.warn(
                    f"{experiment} sets {', '.join(keys)}, and there it wins over {group}={name}. To change that, set "
                    "those keys.",
                    stacklevel=1,
                )


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict):
        yield key, node
        return
    for name, child in node.items():
        yield from _leaves(child, f"{key}.{name}")


def explain(error: Exception, overrides: Sequence[str]) -> SettingError:
    """One of the `COMPOSITION_ERRORS`, as a message that names the setting and the nearest choices."""
    text = str(error).partition("\nConfig search path")[0].strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group.startswith("hydra/") and name in _EXTRAS:
            return SettingError(f'{name} needs an extra. In the clone, run: pip install ".[{_EXTRAS[name]}]"')
        return SettingError(f"{group}={name} is unknown. {choices(name, error.options)}")
    if isinstance(error, OverrideParseException):
        return SettingError(f"Cannot read the override '{error.override}'. Write KEY=VALUE. ({text.splitlines()[0]})")
    if isinstance(error, UnicodeDecodeError):
        return SettingError(f"A config file is not in UTF-8 ({text}). Save it as UTF-8.")
    if re.search(r"@experiment\.|Key 'experiment' not in", text):
        return SettingError(
            f"{text.partition(':')[0]}: The file must begin with `# @package _global_`, before any other comment."
        )
    if unknown := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(unknown[1], overrides) or SettingError(text)
    cause = error.__cause__ or error
    if isinstance(cause, OmegaConfBaseException):
        detail = f"{cause.full_key}: {str(cause).splitlines()[0]}"
        return SettingError(detail if cause is error else f"{text.splitlines()[0]}\n{detail}")
    return SettingError(text)


def _unknown_key(key: str, overrides: Sequence[str]) -> SettingError | None:
    check_slots(assignments([override for override in overrides if "," not in override]))
    # The groups that were chosen decide which keys exist.
    groups = [o for o in overrides if "." not in o.partition("=")[0] and o.partition("=")[0] != key and "," not in o]
    with suppress(*COMPOSITION_ERRORS):
        node: Any = OmegaConf.to_container(compose(groups))
        parts, depth = key.split("."), 0
        while depth < len(parts) - 1 and isinstance(node.get(parts[depth]), dict):
            node, depth = node[parts[depth]], depth + 1
        if parts[0] == "hydra":
            return None
        if parts[depth] in node and depth < len(parts) - 1:
            slot = ".".join(parts[: depth + 1])
            return SettingError(
                f"{slot} is {node[parts[depth]] or 'null'}, which has no fields, so {key} cannot be set. "
                f"Give the whole of it, as in {slot}=q4.8:sr."
            )
        if ".".join(parts[:depth]) in ("buffers", "vars") or ".".join(parts[:2]) in _OPEN_MAPPINGS:
            return SettingError(f"'{key}' is not in the config yet. Add it with a plus: +{key}=...")
        valid = [name for name in node if name != "kind"] if depth else [*ROOT_KEYS, "experiment", "launcher", "search"]
        return SettingError(f"There is no setting '{'.'.join(parts[: depth + 1])}'. {choices(parts[depth], valid)}")
    return None
