"""The built-in models. Importing a module here registers its choices."""

from qgrad.moved import forwarding

__getattr__ = forwarding("tasks.models")
