"""Writes the folder `stored`. Run it only under the released commit, as docs/compatibility.md shows."""

import contextlib
import itertools
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from released import interface
from released.v1 import codings, commands, models, optimizers
from released.v1.files import STORED, save, save_json

import qgrad
import qgrad.cli

COMMIT = "a97444e"
# Scratch memory that a docstring calls internal, and a codec's description for the kernels.
INTERNAL = ("room", "element")
INTERRUPT_AT = {"packed": 7, "qat": 9}


def write_bits():
    arrays, described = {}, {}
    for sample, (x, names, axis) in codings.SAMPLES.items():
        codecs = [qgrad.codec(name) for name in names]
        packs = [codec.encode(x, codings.KEY, axis) for codec in codecs]
        values = torch.stack([codec(x, codings.KEY, axis) for codec in codecs])
        arrays[f"{sample}.input"] = x.double().numpy()
        arrays[f"{sample}.values"] = values.double().numpy()
        arrays[f"{sample}.bytes"] = torch.cat([packed.data for packed in packs]).numpy()
        arrays[f"{sample}.lengths"] = np.array([packed.nbytes for packed in packs])
        arrays[f"{sample}.invalid"] = np.array([bool(packed.invalid) for packed in packs])
        for name, codec in zip(names, codecs, strict=True):
            described[name] = {"name": str(codec), "bits": codec.bits_per_value, "fields": codec.fields()}
    np.savez_compressed(STORED / "bits.npz", **arrays)
    save_json(described, "short_names.json")


def write_models():
    expected = {}
    for name, build in models.MODELS.items():
        model = build("stored")
        models.one_pass(model, "before")  # so that ranges, histories and running statistics are not empty
        save(model, f"models/{name}.pickle")
        save(model.state_dict(), f"models/{name}.pt")
        if name in models.PACKED:
            qgrad.save_packed(model, STORED / f"models/{name}.safetensors")
        expected[name] = {"sites": models.site_names(model), "results": models.two_passes(model)}
    save(expected, "models/expected.pt")


def write_optimizers():
    for name, build in optimizers.OPTIMIZERS.items():
        model, optimizer = build(seed=1)
        optimizers.take_steps(model, optimizer, "before")
        save((model, optimizer), f"optimizers/{name}.pickle")
        save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"optimizers/{name}.pt")
        expected = {"predictions": optimizers.predict(model)}
        expected["weights"] = optimizers.take_steps(model, optimizer, "after")
        save(expected, f"optimizers/{name}_expected.pt")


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


def write_runs(checkout):
    run(commands.FINISHED, "runs/finished")
    for name, overrides in commands.INTERRUPTED.items():
        with ctrl_c_at(INTERRUPT_AT[name]):
            run(overrides, f"runs/{name}", status=130)
        run(overrides, f"runs/{name}_unbroken")
        for checkpoint in Path(f"runs/{name}_unbroken").glob("checkpoint*.pt"):
            checkpoint.unlink()
    run(["-m", "seed=0", *commands.SWEEP], "runs/sweep")
    record = Path("runs/sweep/multirun.yaml")
    record.write_text(record.read_text().replace(str(Path.cwd()), "/project").replace(str(checkout), "/qgrad"))
    shutil.copytree("runs", STORED / "runs", ignore=shutil.ignore_patterns(".lock"))


def config_commands(choices):
    """Few command lines that together make every choice, since composing a config is slow."""
    apart = ("experiment", "codec", "launcher", "search")
    groups = [[f"{group}={name}" for name in names] for group, names in choices.items() if group not in apart]
    lines = [" ".join(filter(None, line)) for line in itertools.zip_longest(*groups)]
    lines += [f"policy={name}" for name in choices["policy"] if name.endswith("_recipe")]  # they set the quantizer
    lines += [f"experiment={name}" for name in choices["experiment"]]
    return [*lines, "codec@quantizer.forward=codebook codec@quantizer.backward=sign"]  # the presets have the rest


def write_interface():
    names = {path: each for path, each in interface.public_names().items() if path.rpartition(".")[2] not in INTERNAL}
    names["qgrad.Packed"] = [parameter for parameter in names["qgrad.Packed"] if parameter[0] not in INTERNAL]
    save_json(names, "names.json")

    choices, defaults = interface.choices(), interface.config_of([])
    configs = {"": defaults}
    for line in config_commands(choices):
        config = interface.config_of(line.split())
        configs[line] = {key: section for key, section in config.items() if section != defaults[key]}
    save_json(configs, "configs.json")
    save_json(choices, "choices.json")
    save_json(interface.flags(), "flags.json")

    commands.write_table(Path.cwd())
    for name, overrides in commands.MEASURED.items():
        run(overrides, name)
    save_json({name: interface.keys_in(Path(name)) for name in commands.MEASURED}, "metric_keys.json")
    save_json(interface.columns_of("runs/sweep"), "columns.json")


def main():
    checkout = Path(qgrad.__file__).resolve().parent.parent
    head = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    if not head.startswith(COMMIT) or subprocess.run(["git", "-C", checkout, "diff", "--quiet", "HEAD"]).returncode:
        raise SystemExit(f"The qgrad in {checkout} is not commit {COMMIT}. Use the Python of a clean checkout of it.")
    torch.set_num_threads(1)
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_bits()
        write_models()
        write_optimizers()
        write_runs(checkout)
        write_interface()


if __name__ == "__main__":
    main()
