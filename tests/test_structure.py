"""The seams of the package, as far as its source shows them. `make lint` checks the import layers."""

import ast
import collections
import importlib
import pkgutil
import re
from pathlib import Path

import qgrad
from qgrad import moved
from qgrad.nn.quantizers.ranges import RangeSource

ROOT = Path(qgrad.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}


def calls(*functions):
    for path, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in functions and len(node.args) > 1:
                yield path, node


def names_below(base):
    own = [each for each in base.__subclasses__() if each.__module__.startswith("qgrad.")]
    return {name for each in own for name in (each.__name__, *names_below(each))}


def test_no_one_asks_which_codec_or_observer_it_has():
    for module in pkgutil.walk_packages([str(ROOT / "codecs")], "qgrad.codecs."):
        importlib.import_module(module.name)
    homes = {"codecs/": names_below(qgrad.Codec), "nn/quantizers/": names_below(RangeSource)}
    assert {"SmaQ", "Ranged"} <= homes["codecs/"] and "LearnedScale" in homes["nn/quantizers/"]
    found = [
        (path, node.lineno)
        for path, node in calls("isinstance", "issubclass")
        for home, names in homes.items()
        if not path.startswith(home) and names & set(re.findall(r"\w+", ast.unparse(node.args[1])))
    ]
    assert found == []


def test_no_one_guesses_at_their_attributes():
    found = [
        (path, node.lineno)
        for path, node in calls("hasattr", "getattr")
        if (node.func.id == "hasattr" or len(node.args) == 3)
        and re.search(r"code|observer|source|quantizer", ast.unparse(node.args[0]))
    ]
    assert found == []


def test_no_package_has_more_than_a_dozen_files():
    counts = collections.Counter(Path(path).parent for path in SOURCES if not Path(path).name.startswith("__"))
    assert [package for package, count in counts.items() if count > 12] == []


def test_torchs_private_api_is_in_one_module():
    private = re.compile(r"torch(\.\w+)*(\.| import )_[A-Za-z]|(?<!self)\._(version|base|saved_\w+|forward_\w*hooks)\b")
    assert [path for path, source in SOURCES.items() if private.search(source)] == ["common/torch_private.py"]


def test_every_old_path_leads_somewhere():
    for old, new in moved._NEW_PLACES.items():
        module = importlib.import_module(f"qgrad.{new}")
        own = [name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == module.__name__]
        own = [name for name in own if not name.startswith("__")]  # the compiler leaves such functions in a module
        assert own and all(getattr(importlib.import_module(f"qgrad.{old}"), name) for name in own)
    for old, new in moved._NAMES.items():
        module, _, name = old.rpartition(".")
        assert getattr(importlib.import_module(f"qgrad.{module}"), name).__name__ == new.rpartition(".")[2]
