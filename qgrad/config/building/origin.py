"""What a job takes over from the run that `method.checkpoint` names: its preprocessing, and its model."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from qgrad.config.building.precision import after_schedule
from qgrad.config.building.tasks import build_data
from qgrad.errors import SettingError, within
from qgrad.nn import Policy
from qgrad.tasks import Data
from qgrad.tasks.batches import fingerprint
from qgrad.tasks.trained_on import REFIT, TrainedOn
from qgrad.training.methods import Method
from qgrad.training.records.checkpoints import checkpoints_in, load_checkpoint
from qgrad.training.records.preprocessing_files import TOKENIZER, load_preprocessing
from qgrad.training.records.stored_run import StoredRun
from qgrad.training.start import Start, load_start

Config = Mapping[str, Any]

BITS_KEYS = ("weight_bits", "activation_bits", "observer")


def origin_of(method: Method) -> StoredRun | None:
    """The run whose preprocessing the job uses, if any."""
    if method.checkpoint is None or method.refit_preprocessing:
        return None
    return StoredRun.around(Path(method.checkpoint).expanduser())


def data_for(config: Config, method: Method) -> Data:
    """The config's data, preprocessed as that of the run was whose model the method starts from."""
    if (run := origin_of(method)) is None:
        return build_data(config)
    with within("method.checkpoint"):
        trained_on = load_preprocessing(run.folder)
    if trained_on is None:
        try:
            own = own_data(run)
        except SettingError as error:
            if not method.trains:
                raise SettingError(f"method.checkpoint: {error} {REFIT}") from None
            warnings.warn(f"{error} So the preprocessing is fitted to this run's data.", stacklevel=1)
            return build_data(config)
        if all(run.config[key] == config[key] for key in ("data", "model")):
            return own
        trained_on = TrainedOn.of(own)
    named = config["model"].get("tokenizer")
    if named not in (None, run.config["model"].get("tokenizer"), run.located_config()["model"].get("tokenizer")):
        raise SettingError(f"model.tokenizer={named} is not the one that the model was trained with. {REFIT}")
    return build_data(config, trained_on)


def own_data(run: StoredRun) -> Data:
    """The data of a run that has kept no preprocessing, which building it fits again."""
    try:
        data = build_data(run.located_config())
    except SettingError as error:
        raise SettingError(
            f"The run in {run.folder} has kept no preprocessing, so its own data is needed to find that. {error}"
        ) from None
    for path in checkpoints_in(run.folder)[:1]:
        if (then := load_checkpoint(path, lazily=True)["data"]) != (now := fingerprint(data.train)):
            raise SettingError(
                f"The run in {run.folder} has kept no preprocessing, and its data has changed: {then} then, {now} now."
            )
    return data


def with_tokenizer(config: Config, run: StoredRun | None) -> Config:
    """The config, in which a Hugging Face model is given the run's copy of its tokenizer."""
    if run is None or config["model"].get("kind") != "hf" or not (run.folder / TOKENIZER).is_dir():
        return config
    return {**config, "model": {**config["model"], "tokenizer": str(run.folder / TOKENIZER)}}


def start_of(config: Config, method: Method, model: nn.Module, policy: Policy) -> Start | None:
    """Load the method's checkpoint into the float model, if it has one."""
    if method.checkpoint is None:
        return None
    run = StoredRun.around(path := Path(method.checkpoint).expanduser())

    def was_replaced(file: Path) -> bool:
        is_same = run is not None and run.config["policy"].get("replace") == config["policy"].get("replace")
        return bool(policy.replace) and is_same and run is not None and run.note_of(file.name).is_quantized

    start = load_start(model, path, policy, method.starts_from_float, not method.trains, was_replaced)
    if start.note.sites is not None:
        return start
    # No record says which quantizers the ranges are for.
    if run is None:
        return replace(start, fits_all=not method.trains)
    return replace(start, fits_all=_forward(run.config, start.note.schedule_epoch) == _forward(config, 0))


def _forward(config: Config, schedule_epoch: int) -> tuple[Any, ...]:
    """The settings that decide a forward pass."""
    quantizer, policy = after_schedule(config, schedule_epoch)
    return quantizer, {**policy, "loss": None}, [config["method"].get(key) for key in BITS_KEYS]
