"""Packing what autograd saves for the backward pass."""

from qgrad.moved import forwarding

__getattr__ = forwarding("nn.saved")
