"""The command lines of the stored runs, plans and exports."""

from released.v1.commands import SMALL

ONE_EPOCH = [*SMALL, "trainer.epochs=1"]
FINISHED = {
    "float": [*ONE_EPOCH, "quantizer=none"],
    "integers": [*ONE_EPOCH, "policy=integer_inference", "quantizer=fixed8", "trainer.save_packed=true"],
    "frozen": [
        *ONE_EPOCH,
        "policy=weights_only",
        "quantizer.forward=nf4",
        "policy.pack_frozen=true",
        "+updates.groups.stem={match:fc1.weight,frozen:true}",
    ],
}
_THREE_EPOCHS = [*SMALL, "trainer.epochs=3", "scheduler=cosine"]
INTERRUPTED = {
    "fused": [
        *_THREE_EPOCHS,
        *("quantizer=none", "optimizer=adamw", "optimizer.lr=0.01"),
        *("buffers=8bit", "updates.packed=true", "updates.fused=true"),
    ],
    "recipe": [*_THREE_EPOCHS, "policy=fp8_recipe", "model.hidden=[6,6]"],
}
EVALUATION = ["policy=weights_only", "quantizer.forward=int4@channel"]
PLANS = {
    "bits": [*ONE_EPOCH, "logger=none", "--bits", "8"],
    "budget": ["runs/float", "--budget", "6", "--formats", "int4,int8"],
}
EXPORTS = {"npz": "model.npz", "qonnx": "model.qonnx.onnx", "onnx": "model.onnx"}
"""Of the run `integers`, by format."""
