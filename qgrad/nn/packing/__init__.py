"""Weights that are held as packed bytes, and decoded as they are used."""
