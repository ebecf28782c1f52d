# @package _global_
# Jobs run side by side on this machine, one per GPU or, on the CPU, one per core. hydra.launcher.n_jobs changes
# their number, and they share out the GPUs and the threads.
defaults:
  - override /hydra/launcher: joblib
  - _self_

hydra:
  mode: MULTIRUN  # Hydra would ignore the launcher without -m
  launcher:
    batch_size: 1
    n_jobs: ${qgrad.joblib_workers:${trainer.device}}
