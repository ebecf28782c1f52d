"""Finished runs as the source of a config and a model: `qgrad eval` and `qgrad.load_run`."""
