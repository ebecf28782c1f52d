"""The command lines of the stored runs, and those whose metric keys are frozen."""

from released.v1.inputs import noise

# An epoch has four steps.
SMALL = [
    "model=mlp",
    "model.hidden=[6]",
    "data.limit=128",
    "trainer.batch_size=32",
    "trainer.measure_every=5",
    "trainer.device=cpu",
]

FINISHED = [
    *SMALL,
    "experiment=quickstart",
    "trainer.epochs=2",
    "trainer.save_packed=true",
    "trainer.export_integers=true",
]
# Only the optimizers round stochastically, since their random stream is their own and is stored.
INTERRUPTED = {
    "packed": [
        *SMALL,
        "quantizer.forward=int8",
        "quantizer.backward=e5m10",
        "+quantizer.observer=moving_average",
        "+policy.schedule.2.backward=bf16",
        "optimizer=adamw",
        "optimizer.lr=0.01",
        "scheduler=cosine",
        "buffers=8bit",
        "updates.weights=int8@channel",
        "updates.accumulator=bf16:sr",
        "updates.packed=true",
        "saved=int8@64",
        "trainer.loss_scale=dynamic",
        "trainer.clip_norm=1",
        "trainer.average_from=2",
        "trainer.epochs=3",
    ],
    "qat": [*SMALL, "method=qat", "method.observer=lsq", "method.lr=0.02", "trainer.epochs=1"],
}
SWEEP = [*SMALL, "trainer.epochs=1", "quantizer=fixed16,fp8"]

_ONE_STEP = ["trainer.max_steps=1", "quantizer=int8"]
_TABLE = [*_ONE_STEP, "model=mlp", "model.hidden=[2]", "data=arrays", "data.path=table.csv"]
_TEXT = [*_ONE_STEP, "data=text", "data.path=table.csv", "data.context=8"]
_EVERY_TAG = ["optimizer=adam", "buffers=follow", "updates=follow", "updates.accumulator=bf16", "saved=int8"]
_TRAINER = ["policy.loss=both", "trainer.loss_scale=dynamic", "trainer.average_from=1", "trainer.clip_norm=1"]
MEASURED = {
    "every_tag": [*_TABLE, "data.target=label", *_EVERY_TAG, *_TRAINER],
    "regression": [*_TABLE, "data.target=size", "data.task=regression", "updates=follow", "buffers=follow"],
    "language": [*_TEXT, "model=gpt", "model.layers=1", "model.width=8"],
}


def write_table(folder):
    """The data of the `MEASURED` runs, which read it as a table and as text."""
    rows = [f"{a},{b},{a + b},{int(a > b)}\n" for a, b in (noise((60, 2), "table") * 64).int().tolist()]
    (folder / "table.csv").write_text("a,b,size,label\n" + "".join(rows))
