import contextlib
import functools
import gc
import json
import os

import pytest
import torch
from card import pretend_card
from hypothesis import HealthCheck, settings
from interpreter import speed_up_the_interpreter
from support import on_a_large_stack

from qgrad.kernels import backends, cards
from qgrad.kernels.backends import using
from qgrad.kernels.interface import OPERATIONS
from qgrad.kernels.operands import Ending, Side
from qgrad.kernels.probe import tensors_in
from qgrad.kernels.steps import Batch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anything imports onnxruntime, which would report to its makers
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # with every peer imported, a full collection takes over a second
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


QUICK_RUNS = ("tests/test_cli.py", "tests/released/")
EVERY_CODEC_FILES = (
    "tests/codecs/test_properties.py",
    "tests/kernels/test_portable.py",
    "tests/kernels/test_operators.py",
)
SLOW_FILES = ("tests/nn/test_real_models.py", "tests/analysis/test_wandb_runs.py")


def pytest_addoption(parser):
    parser.addoption(
        "--on-the-gpu", action="store_true", help="only the tests that launch kernels where there is a GPU"
    )
    parser.addoption("--rewrite-docs", action="store_true", help="write the manual's table of exports anew")


def uses_a_gpu(item):
    backend = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
    return backend == "triton" or "triton" in item.fixturenames or item.get_closest_marker("gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test that runs the trainer is an integration test. The quick ones keep the command line's and the release's."""
    if config.getoption("--on-the-gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not uses_a_gpu(item)])
        items[:] = filter(uses_a_gpu, items)
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip("there is no GPU"))
        runs_the_trainer = "cli" in item.fixturenames and not item.nodeid.startswith(QUICK_RUNS)
        searches = ":mse" in item.name and item.nodeid.startswith(EVERY_CODEC_FILES)  # 28 portable round trips each
        if runs_the_trainer or searches or item.nodeid.startswith(SLOW_FILES):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Triton's interpreter and the compilers go deep, and gain up to a quarter."""
    item.runtest = functools.partial(on_a_large_stack, item.runtest)


def pytest_sessionfinish():
    gc.freeze()  # or the last collections would take seconds


@pytest.fixture(scope="session", autouse=True)
def offline_wandb(tmp_path_factory):
    """No test may see the developer's credentials or reach W&B."""
    home = tmp_path_factory.mktemp("wandb_home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("QGRAD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def native():
    try:
        from qgrad.kernels import _native
    except ImportError:
        pytest.skip("the native extension is not built")
    with using("native"):
        yield _native
    _native.use_instruction_set(len(_native.instruction_sets()) - 1)


@pytest.fixture
def triton(monkeypatch):
    """The Triton kernels, without the probe and its fallback. With a GPU, they take each CPU tensor there and back."""
    pytest.importorskip("triton")
    from qgrad.kernels import triton as kernels

    if HAS_GPU:
        monkeypatch.setattr(kernels, "supports", lambda operation, device, in_float64: not in_float64)
        for operation in (*OPERATIONS, "tensor_core_matmul"):
            monkeypatch.setattr(kernels, operation, by_way_of_the_gpu(getattr(kernels, operation)))
    else:
        speed_up_the_interpreter(monkeypatch)
    with using("triton", probe=False):
        yield kernels


def by_way_of_the_gpu(operation):
    def moved(x):
        if isinstance(x, list) or type(x) in (Side, Ending):
            return (list if isinstance(x, list) else x._make)(map(moved, x))
        if not isinstance(x, torch.Tensor):
            return x
        memory = x.detach().resolve_neg().untyped_storage().cuda()
        return torch.empty(0, dtype=x.dtype, device="cuda").set_(memory, x.storage_offset(), x.shape, x.stride())

    def run(first, *rest):
        if isinstance(first, Batch):
            operation(there := first.to(torch.device("cuda")))
            for x, result in zip(first.written(), there.written(), strict=True):
                x.detach().copy_(result)
            return None
        if first.device.type != "cpu":  # `is_cpu` may be patched
            return operation(first, *rest)
        result = operation(there := moved(first), *(others := list(map(moved, rest))))
        if result is None:
            first.detach().copy_(there)
            return None
        for x, written in zip(_histories_in(rest), _histories_in(others), strict=True):
            x.data.copy_(written)
        return _back(result)

    return run


def _histories_in(arguments):
    items = [item for each in arguments if isinstance(each, list) for item in each]
    return tensors_in([item.latest if type(item) is Side else item for item in items])


def _back(result):
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))(map(_back, result))
    if result is None:
        return None
    return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cpu").copy_(result)


@pytest.fixture(params=["native", "portable", pytest.param("triton", marks=pytest.mark.slow)])
def backend(request):
    if request.param == "triton" and not HAS_GPU and request.node.get_closest_marker("large"):
        pytest.skip("too many values for the interpreter")
    if request.param != "portable":
        request.getfixturevalue(request.param)
    with using(request.param, probe=False):
        yield request.param


@pytest.fixture
def card(monkeypatch):
    """Call it with a card's name, and the CPU is that card from then on. It returns the stand-in for its library."""
    with contextlib.ExitStack() as stack:

        def become(name):
            stack.enter_context(using(backends.selection.choice, probe=backends.selection.probe is not None))
            return pretend_card(monkeypatch, name)

        yield become


@pytest.fixture
def plain_processor(card):
    """A CPU with neither VNNI nor bfloat16 instructions."""
    card(cards.Card(cards.PROCESSOR, (), {}))


@pytest.fixture
def own_registry(monkeypatch):
    """The built-in choices only; what a test registers is gone after it."""
    import qgrad.cli

    tables = qgrad.registry._constructors
    for group in tables:
        built_in = {name: maker for name, maker in tables[group].items() if maker.__module__.startswith("qgrad.")}
        monkeypatch.setitem(tables, group, built_in)


class Outcome:
    """What one command line did."""

    def __init__(self, status, captured, folder):
        self.status, self.out, self.err, self.folder = status, captured.out, captured.err, folder

    def summary(self, job=""):
        return json.loads((self.folder / job / "summary.json").read_text())

    def repeatable(self, job=""):
        """The summary without the one figure that the operating system supplies."""
        return {key: value for key, value in self.summary(job).items() if key != "memory/peak_bytes"}

    def rows(self, name="metrics", job=""):
        return [json.loads(line) for line in (self.folder / job / f"{name}.jsonl").read_text().splitlines()]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `qgrad ARGUMENTS` in an empty folder; by default for three steps, without W&B."""
    from qgrad.cli import main

    monkeypatch.chdir(tmp_path)
    runs = iter(range(1000))

    def run(*arguments, steps=3, logger="none", folder=None):
        folder = folder or tmp_path / f"run{next(runs)}"
        extra = [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"]
        extra += [f"logger={logger}"] * bool(logger) + [f"trainer.max_steps={steps}"] * bool(steps)
        extra = [each for each in extra if arguments[:1] != ("eval",) or not each.startswith("trainer.")]
        commands = ("sites", "formats", "report", "doctor", "explain", "plan", "export")
        is_command = bool(arguments) and arguments[0] in commands
        status = main([*arguments] if is_command else [*arguments, *extra])
        return Outcome(status, capsys.readouterr(), folder)

    return run
