import copy
import pickle

import pytest
import torch
from torch.nn import functional
from torchvision import models

import qgrad
from qgrad import Rule, SettingError
from qgrad.tasks import Classification
from qgrad.tasks.models import resnet, vision
from qgrad.tasks.models.classifiers import cnn1d
from qgrad.tasks.models.gpt import gpt
from qgrad.tasks.objectives import training_loss


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_with_the_large_stem_a_resnet_is_torchvisions(name):
    ours, theirs = getattr(resnet, name)((3, 224, 224), 7), models.get_model(name, num_classes=7)
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(ours(images), theirs(images))


def test_the_small_stem_keeps_the_size():
    model = resnet.resnet18((3, 32, 32), 10)
    # torchvision's count, less 990 classes and 40 of the first kernel's 49 places.
    assert sum(p.numel() for p in model.parameters()) == 11_689_512 - 990 * 513 - 40 * 3 * 64
    assert model[:-3](torch.randn(2, 3, 32, 32)).shape == (2, 512, 4, 4)
    assert resnet.resnet18((1, 32, 32), 10, stem="large", width=2)[:-3](torch.randn(2, 1, 32, 32)).shape == (
        2,
        16,
        1,
        1,
    )


def test_a_rule_reaches_the_residual_sums():
    model = qgrad.quantize_model(resnet.resnet18((3, 8, 8), 10, width=4), Rule(types="Add", output="q6.2"))
    assert [site.path for site in qgrad.sites(model)] == [f"layer{a}.{b}.add" for a in range(1, 5) for b in range(2)]
    quarters = 4 * model[:-3](torch.randn(4, 3, 8, 8))
    assert quarters.any() and torch.equal(quarters, quarters.round())


@pytest.mark.filterwarnings("ignore:fold_bn removed")
def test_every_batch_norm_of_a_resnet_folds():
    model, images = resnet.resnet50((3, 8, 8), 10, width=2).eval(), torch.randn(2, 3, 8, 8)
    folded = qgrad.quantize_model(copy.deepcopy(model), qgrad.Policy(default=Rule(weight="fp32"), fold_bn=True))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), model(images), rtol=1e-3, atol=1e-4)


def test_gpt_sees_no_later_token():
    model, tokens = gpt((6,), 9, 9, layers=2, width=8, heads=2), torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 5, 6]])
    first, second = model(tokens)
    assert torch.isclose(first, second, atol=1e-7).all(1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("length", [1, 7, 8])
def test_cnn1d_takes_any_length(length):
    assert cnn1d((3, length), 4)(torch.randn(2, 3, length)).shape == (2, 4)


def test_auxiliary_heads_join_the_loss_or_are_removed():
    images, labels = torch.randn(2, 1, 16, 16), torch.tensor([0, 2])
    model = vision.torchvision((1, 16, 16), 3, "googlenet", resize=32, auxiliary_weight=0.3)
    model, heads = pickle.loads(pickle.dumps(model)), {}
    for name in ("fc", "aux1", "aux2"):
        getattr(model, name).register_forward_hook(lambda _, __, output, name=name: heads.update({name: output}))
    loss = training_loss(Classification(), model(images), labels)
    losses = {name: functional.cross_entropy(output, labels) for name, output in heads.items()}
    torch.testing.assert_close(loss, losses["fc"] + 0.3 * (losses["aux1"] + losses["aux2"]))
    assert model.eval()(images).shape == (2, 3)

    model = vision.torchvision((1, 16, 16), 3, "googlenet", resize=32)
    assert model(images).shape == (2, 3)
    assert not any("aux" in name for name in model.state_dict())


def test_pretrained_weights_are_downloaded_and_get_a_new_head(tmp_path, monkeypatch, mirror):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(models.SqueezeNet1_1_Weights.DEFAULT.value, "url", f"{mirror.url}/squeeze.pth")
    with pytest.raises(SettingError, match=r"download failed.*squeeze\.pth into .*hub/checkpoints"):
        vision.torchvision((3, 32, 32), 4, "squeezenet1_1", "DEFAULT")
    source = models.squeezenet1_1()
    torch.save(source.state_dict(), mirror.folder / "squeeze.pth")
    model = vision.torchvision((3, 32, 32), 4, "squeezenet1_1", "DEFAULT")
    torch.testing.assert_close(model.features.state_dict(), source.features.state_dict(), rtol=0, atol=0)
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: vision.torchvision((3, 8, 8), 2, "squeezenet1_1"), r"cannot take images of 8x8 .*model\.resize=224"),
        (lambda: vision.torchvision((3, 8, 8), 2, "resnet_18"), "Did you mean 'resnet18'"),
        (lambda: vision.torchvision((3, 8, 8), 2, "fcn_resnet50"), "is unknown"),
        (lambda: vision.torchvision((2, 8, 8), 2), "not 2 channels"),
        (lambda: vision.torchvision((3, 8, 8), 2, weights="best"), "IMAGENET1K_V1"),
        (lambda: vision.torchvision((3, 8, 8), 2, auxiliary_weight=0.3), "has no such head"),
        (lambda: vision.inception((3, 32, 32), 2, stem="large"), "75x75 or more"),
        (lambda: resnet.resnet18((3, 8, 8), 2, stem="cifar"), "auto, small, large"),
        (lambda: cnn1d((3, 8), 2, kernel_size=4), "must be odd"),
        (lambda: gpt((8,), 5, 5, width=10), "multiple of heads=4"),
    ],
)
def test_settings_that_cannot_work(build, message):
    with pytest.raises(SettingError, match=message):
        build()
