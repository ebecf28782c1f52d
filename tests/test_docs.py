"""Every example in the manual and in the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import shlex
import sys
import types
from pathlib import Path

import pytest
import torch

import qgrad

pytestmark = pytest.mark.usefixtures("own_registry")

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IN_ORDER = ROOT / "docs" / "sensor-to-chip.md"
"""Its Python and its commands build on each other."""
APART = [page for page in PAGES if page != IN_ORDER]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("qgrad ")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in APART if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    """The examples hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"example_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", list(filter(commands, APART)), ids=lambda page: page.name)
@pytest.mark.slow
def test_command_lines(page, cli):
    for command in commands(page):
        arguments = shlex.split(command, comments=True)[1:]
        folders = [argument for argument in arguments if argument.startswith(("hydra.run.dir=", "hydra.sweep.dir="))]
        run = cli(*(a for a in arguments if a not in folders), folder=folders[0].partition("=")[2] if folders else None)
        assert run.status == 0, f"{command}\n{run.err}"


@pytest.mark.filterwarnings("ignore")
def test_from_a_sensor_to_qonnx(cli):
    names, said = {}, ""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", IN_ORDER.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(compile(block, str(IN_ORDER), "exec"), names)
        elif language == "text":
            assert block in said
        for command in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            arguments = [each for each in shlex.split(command)[1:] if not each.startswith("hydra.run.dir=")]
            run = cli(*arguments, steps=None, folder=Path("outputs/sensor"))
            assert run.status == 0, run.err
            said += run.out
    assert run.summary()["test/accuracy"] > 0.9
    assert len(names["simulated"]) > 1000


def test_docstrings():
    names = [
        module.name
        for module in pkgutil.walk_packages(qgrad.__path__, "qgrad.")
        if not re.search("__main__|native|triton", module.name)
    ]
    known = {"torch": torch, "nn": torch.nn} | {name: getattr(qgrad, name) for name in qgrad.__all__}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=known) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("experiments/**/*.md"))], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
