"""Builds a job's parts from its resolved config.

Begin at `job`.

- Reading the config: `choices`, `slots`.
- Its groups: `tasks`, `precision`, `packing`, `updates`, `teacher`.
- Earlier runs and other inputs: `inputs`, `origin`, `float_origin`, `stored`, `held_out`, `frozen`, `planned`.
- Checks before training: `trial`, `integer_step`.
"""
