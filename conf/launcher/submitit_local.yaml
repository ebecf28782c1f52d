# @package _global_
# As slurm, but all jobs start at once on this machine and share out its GPUs: a rehearsal for the cluster.
defaults:
  - override /hydra/launcher: submitit_local
  - _self_

hydra:
  mode: MULTIRUN  # Hydra would ignore the launcher without -m
