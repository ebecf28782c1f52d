"""Every model and every data option trains from the command line."""

import math

import pytest
from sample_data import MAKERS, overrides

from qgrad import registry

pytestmark = pytest.mark.usefixtures("own_registry")

# Each model with data that suits it. The networks are narrow, for speed.
MODELS = {
    "mlp": ("arrays",),
    "cnn": ("digits",),
    "cnn1d": ("arrays",),
    "resnet18": ("cifar10", "model.width=4"),
    "resnet34": ("cifar100", "model.width=4"),
    "resnet50": ("image_folder", "model.width=4"),
    "inception": ("image_folder", "data.size=8", "policy=activations_only"),
    "torchvision": ("mnist", "model.architecture=shufflenet_v2_x0_5", "model.resize=64"),
    "gpt": ("text", "model.layers=1", "model.width=16"),
    "hf": ("labelled_text",),
    "hf_lm": ("instructions",),
}
DATA = {"fashion_mnist": "cnn", "glue": "hf", "imdb": "hf"}
CASES = [(model, *case) for model, case in MODELS.items()] + [(model, data) for data, model in DATA.items()]


@pytest.fixture
def train(cli, tmp_path, bert, llama):
    def run(model, data, *settings):
        files = overrides(data, tmp_path)
        files += {"hf": [f"model.name={bert}"], "hf_lm": [f"model.name={llama}"]}.get(model, [])
        return cli(f"model={model}", f"data={data}", *files, "trainer.batch_size=8", *settings, steps=2)

    return run


def test_every_option_has_a_case():
    assert sorted(MODELS) == registry.names("model")
    assert sorted({case[1] for case in CASES}) == sorted(MAKERS) == registry.names("data")


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(case[:2]))
def test_trains(train, case):
    run = train(*case)
    assert run.status == 0, run.err
    summary = run.summary()
    assert (summary["status"], summary["step"]) == ("finished", 2)
    assert math.isfinite(summary["test/loss"])
    assert summary["compression/ratio_activation_grad"] == 2
    assert "have not run" not in run.err


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("mlp", "text", "mlp takes numbers, but the data has tokens"),
        ("cnn1d", "text", "cnn1d takes numbers"),
        ("cnn1d", "digits", "cnn1d takes signals of shape (channels, time)"),
        (
            "cnn",
            "arrays",
            "cnn takes images of shape (channels, height, width), but the data has inputs of shape (2, 8)",
        ),
        ("resnet18", "text", "resnet18 takes images"),
        ("inception", "arrays", "inception takes images"),
        ("torchvision", "arrays", "torchvision takes images"),
        ("gpt", "digits", "gpt takes tokens"),
        ("gpt", "labelled_text", "needs a model that brings a tokenizer"),
        ("cnn", "glue", "needs a model that brings a tokenizer"),
        ("gpt", "instructions", "need a model that brings a tokenizer"),
        ("hf_lm", "digits", "takes data=text or data=instructions"),
        ("hf_lm", "labelled_text", "takes data=text or data=instructions"),
        ("hf", "digits", "hf takes labelled text"),
        ("hf", "text", "hf takes labelled text"),
    ],
)
def test_a_model_that_does_not_suit_the_data(train, model, data, message):
    run = train(model, data)
    assert run.status != 0
    assert message in run.err
    assert "Traceback" not in run.err
