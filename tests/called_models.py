"""Unmodified models whose own code adds and attends, each with an input and the rule that reaches those calls."""

import torch
from torch import nn

import qgrad
from qgrad.tasks.models.gpt import GPT


def resnet18():
    import torchvision

    return torchvision.models.resnet18(num_classes=4), torch.randn(2, 3, 33, 33)


def gpt():
    return GPT(20, 20, 8, layers=2, width=16, heads=2, dropout=0.0), torch.randint(20, (2, 8))


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)), torch.randn(2, 8, 16)


def gpt2(attention="sdpa"):
    import transformers

    drops = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **drops
    )
    return _causal(config, attention)


def llama(attention="sdpa"):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    return _causal(transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes), attention)


def _causal(config, attention):
    import transformers

    config.use_cache, config.initializer_range = False, 0.3
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.train(), torch.randint(20, (2, 8))


MODELS = {
    "resnet18": resnet18,
    "gpt": gpt,
    "encoder": encoder,
    "gpt2": gpt2,
    "llama": llama,
    "gpt2-eager": lambda: gpt2("eager"),
    "llama-eager": lambda: llama("eager"),
}


def rule_for(name, forward, backward=None, **options):
    quantizer = qgrad.Quantizer(forward, backward, **options)
    if name == "resnet18":
        return qgrad.Rule(match="layer*", ops="add", output=quantizer)
    return qgrad.Rule(match="blocks.?" if name == "gpt" else "*attn", attention=quantizer)


def logits(output):
    return output if isinstance(output, torch.Tensor) else output.logits


def step(model, x, seed=1):
    """The output and the gradients of one pass."""
    model.zero_grad()
    torch.manual_seed(seed)
    y = logits(model(x))
    (y * torch.linspace(-1, 1, y.numel()).view_as(y).sin()).sum().backward()
    return [y.detach(), *(parameter.grad.clone() for parameter in model.parameters())]


def by_hand(forward, backward=None, axis=-1):
    """Bare codec calls, straight through."""

    class Coded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return qgrad.codec(forward)(x, axis=axis)

        @staticmethod
        def backward(ctx, gradient):
            return gradient if backward is None else qgrad.codec(backward)(gradient, axis=axis)

    return Coded.apply
