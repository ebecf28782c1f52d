"""What the scripts share that write a release's stored files. They run under that release's qgrad."""

import contextlib
import itertools
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import torch
from released import interface
from released.v1 import models, optimizers

import qgrad
import qgrad.cli


@contextlib.contextmanager
def writing(release):
    """Empties the release's folder, and yields its checkout. Inside, the working directory is a scratch folder."""
    checkout = Path(qgrad.__file__).resolve().parent.parent
    git = ["git", "-C", checkout]
    head = subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    if not head.startswith(release.commit) or subprocess.run([*git, "diff", "--quiet", "HEAD"]).returncode:
        raise SystemExit(f"The qgrad in {checkout} is not {release.commit}. Use the Python of a clean checkout of it.")
    torch.set_num_threads(1)
    shutil.rmtree(release.folder, ignore_errors=True)
    release.folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        yield checkout


def write_models(release, builders, packed):
    expected = {}
    for name, build in builders.items():
        model = build("stored")
        models.one_pass(model, "before")  # so that ranges, histories and running statistics are not empty
        release.save(model, f"models/{name}.pickle")
        release.save(model.state_dict(), f"models/{name}.pt")
        if name in packed:
            qgrad.save_packed(model, release.folder / f"models/{name}.safetensors")
        expected[name] = {"sites": models.site_names(model), "results": models.two_passes(model)}
    release.save(expected, "models/expected.pt")


def write_optimizers(release, builders):
    for name, build in builders.items():
        model, optimizer = build(seed=1)
        optimizers.take_steps(model, optimizer, "before")
        release.save((model, optimizer), f"optimizers/{name}.pickle")
        release.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"optimizers/{name}.pt")
        expected = {"predictions": optimizers.predict(model)}
        expected["weights"] = optimizers.take_steps(model, optimizer, "after")
        release.save(expected, f"optimizers/{name}_expected.pt")


def run(overrides, folder, status=0):
    key = "hydra.sweep.dir" if "-m" in overrides else "hydra.run.dir"
    assert qgrad.cli.main([*overrides, "logger=none", f"{key}={folder}"]) == status


@contextlib.contextmanager
def ctrl_c_at(step):
    """Interrupts the run in that training step."""
    passes = itertools.count(1)

    def count(module, inputs):
        is_first_layer = isinstance(module, torch.nn.Flatten) and module.training and torch.is_grad_enabled()
        if is_first_layer and next(passes) == step:
            signal.raise_signal(signal.SIGINT)

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield


def write_interrupted(overrides, name, step):
    """A run that is cut short, and its unbroken twin."""
    with ctrl_c_at(step):
        run(overrides, f"runs/{name}", status=130)
    run(overrides, f"runs/{name}_unbroken")
    for checkpoint in Path(f"runs/{name}_unbroken").glob("checkpoint*.pt"):
        checkpoint.unlink()


def config_commands(choices):
    """Few command lines that together make every choice, since composing a config is slow."""
    apart = ("experiment", "codec", "launcher", "search")
    groups = [[f"{group}={name}" for name in names] for group, names in choices.items() if group not in apart]
    lines = [" ".join(filter(None, line)) for line in itertools.zip_longest(*groups)]
    lines += [f"policy={name}" for name in choices["policy"] if name.endswith("_recipe")]  # they set the quantizer
    lines += [f"experiment={name}" for name in choices["experiment"]]
    return [*lines, "codec@quantizer.forward=codebook codec@quantizer.backward=sign"]  # the presets have the rest


def write_command_line(release, commands):
    """The choices, the config keys with their defaults, and the flags of these `commands`."""
    choices, defaults = interface.choices(), interface.config_of([])
    configs = {"": defaults}
    for line in config_commands(choices):
        config = interface.config_of(line.split())
        configs[line] = {key: section for key, section in config.items() if section != defaults[key]}
    release.save_json(configs, "configs.json")
    release.save_json(choices, "choices.json")
    release.save_json(interface.flags(commands), "flags.json")
