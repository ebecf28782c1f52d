"""A folder that Hugging Face's transformers loads, with weights in the packed forms of compressed-tensors."""

from qgrad.export.hugging_face.exporting import export_hf

__all__ = ["export_hf"]
