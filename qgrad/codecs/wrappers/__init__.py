"""Codecs that are made of a function, or of another codec."""
