"""Readers of the kinds of file that users bring."""
