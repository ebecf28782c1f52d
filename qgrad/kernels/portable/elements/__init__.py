"""Formats that round each value onto a fixed set, and their scales."""
