"""A study of planned formats against one format for all tensors."""
