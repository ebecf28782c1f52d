"""Writes the folder `stored`. Run it only under the released commit, as docs/compatibility.md shows."""

import shutil
from pathlib import Path

import numpy as np
import torch
from released import interface, writing
from released.files import V1
from released.v1 import codings, commands, models, optimizers

import qgrad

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
    np.savez_compressed(V1.folder / "bits.npz", **arrays)
    V1.save_json(described, "short_names.json")


def write_runs(checkout):
    writing.run(commands.FINISHED, "runs/finished")
    for name, overrides in commands.INTERRUPTED.items():
        writing.write_interrupted(overrides, name, INTERRUPT_AT[name])
    writing.run(["-m", "seed=0", *commands.SWEEP], "runs/sweep")
    record = Path("runs/sweep/multirun.yaml")
    record.write_text(record.read_text().replace(str(Path.cwd()), "/project").replace(str(checkout), "/qgrad"))
    shutil.copytree("runs", V1.folder / "runs", ignore=shutil.ignore_patterns(".lock"))


def write_metric_keys():
    commands.write_table(Path.cwd())
    for name, overrides in commands.MEASURED.items():
        writing.run(overrides, name)
    V1.save_json({name: interface.keys_in(Path(name)) for name in commands.MEASURED}, "metric_keys.json")
    V1.save_json(interface.columns_of("runs/sweep"), "columns.json")


def main():
    with writing.writing(V1) as checkout:
        write_bits()
        writing.write_models(V1, models.MODELS, models.PACKED)
        writing.write_optimizers(V1, optimizers.OPTIMIZERS)
        write_runs(checkout)
        writing.write_command_line(V1, ("sites", "report", "formats"))
        write_metric_keys()


if __name__ == "__main__":
    main()
