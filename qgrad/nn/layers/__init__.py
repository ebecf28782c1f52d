"""What a layer's class gains when it is quantized, for each kind of layer."""

from qgrad.moved import forwarding

__getattr__ = forwarding("nn.layers")
