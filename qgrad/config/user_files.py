"""Reads the user's YAML files for Hydra, and checks `--config-dir` for what Hydra would pass over in silence."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from qgrad import registry
from qgrad.common.overrides import uninterpolated
from qgrad.errors import SettingError

CONFIG_MODULE = "qgrad.conf"


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's reader of folders, for files as editors and runs write them. Hydra's registry needs it to keep the name."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)
        text = path.read_text(encoding="utf-8-sig")
        stream = io.StringIO(text)
        stream.name = str(path)  # for the parser's errors
        is_record = path.name == "config.yaml" and path.with_name("run.json").exists()
        config = OmegaConf.create(_literal(yaml.safe_load(stream))) if is_record else OmegaConf.load(stream)
        header = self._get_header_dict(re.sub(r"(?m)^(%.*|---)", "", text))
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)


def install_source() -> None:
    """Have Hydra read folders through `FileConfigSource`."""
    SourcesRegistry.instance().types["file"] = FileConfigSource


def _literal(node: Any) -> Any:
    """A run's record has its interpolations filled in, so what still looks like one is text."""
    if isinstance(node, dict):
        return {key: _literal(child) for key, child in node.items()}
    if isinstance(node, list):
        return list(map(_literal, node))
    return uninterpolated(node) if isinstance(node, str) else node


def check_names(folder: Path, chosen: Sequence[tuple[str, str]]) -> None:
    """A built-in choice wins over the user's file of the same name, and a .yml file is never found."""
    for group, name in chosen:
        path = folder / group / f"{name}.yaml"
        built_in = resources.files(CONFIG_MODULE) / group / path.name
        is_registered = group in registry.SUPPLIED and name in registry.names(group)
        if path.is_file() and (is_registered or (built_in.is_file() and built_in.read_bytes() != path.read_bytes())):
            raise SettingError(f"{path} would be ignored, since {group}={name} exists already. Rename the file.")
        if not path.is_file() and path.with_suffix(".yml").is_file():
            raise SettingError(f"Hydra reads only .yaml files. Rename {path.with_suffix('.yml')}.")


def choices_in(folder: Path, group: str, name: str) -> Iterator[tuple[str, str]]:
    """The choice `group=name`, and those that the user's file of it makes in turn."""
    yield group, name
    for entry in _content(folder, group, name).get("defaults") or ():
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if isinstance(value, str):
                yield str(key).split()[-1].lstrip("/"), value


def imports_in(folder: Path, group: str, name: str) -> list[str]:
    """The `imports` of a user's file, which its own defaults may need."""
    names = _content(folder, group, name).get("imports")
    return list(map(str, names)) if isinstance(names, list) else []


def _content(folder: Path, group: str, name: str) -> dict:
    with suppress(OSError, ValueError, yaml.YAMLError):  # Hydra will say what is wrong with it
        if isinstance(content := yaml.safe_load((folder / group / f"{name}.yaml").read_bytes()), dict):
            return content
    return {}
