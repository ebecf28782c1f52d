"""Reads the examples of a manual's pages, and runs them."""

import pkgutil
import re
import shlex
import sys
import types
from pathlib import Path

IN_ORDER = "sensor-to-chip.md"
"""The page whose Python and commands build on each other."""


def pages_in(checkout):
    return [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]


def examples_on(page):
    """Each block's language and text. The blocks of `text` on the page that runs in order are what it prints."""
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    languages = ("python", "sh", "text") if page.name == IN_ORDER else ("python", "sh")
    return [[language, block] for language, block in blocks if language in languages]


def programs(examples):
    return [block for language, block in examples if language == "python"]


def commands(examples):
    lines = [line for language, block in examples if language == "sh" for line in block.splitlines()]
    return [line for line in lines if line.startswith("qgrad ")]


def run_programs(name, examples, monkeypatch):
    """They hold their own assertions."""
    module = types.ModuleType(f"example_{Path(name).stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in programs(examples):
        exec(compile(block, name, "exec"), vars(module))


def run_commands(examples, cli):
    for command in commands(examples):
        arguments = shlex.split(command, comments=True)[1:]
        folders = [argument for argument in arguments if argument.startswith(("hydra.run.dir=", "hydra.sweep.dir="))]
        run = cli(*(a for a in arguments if a not in folders), folder=folders[0].partition("=")[2] if folders else None)
        assert run.status == 0, f"{command}\n{run.err}"


def run_in_order(examples, cli):
    names, said = {}, ""
    for language, block in examples:
        if language == "python":
            exec(compile(block, IN_ORDER, "exec"), names)
        elif language == "text":
            assert block in said
        for command in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            arguments = [each for each in shlex.split(command)[1:] if not each.startswith("hydra.run.dir=")]
            run = cli(*arguments, steps=None, folder=Path("outputs/sensor"))
            assert run.status == 0, run.err
            said += run.out
    assert run.summary()["test/accuracy"] > 0.9
    assert len(names["simulated"]) > 1000


def exists(name):
    """Whether a dotted name leads somewhere."""
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
