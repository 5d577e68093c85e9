# @package _global_
defaults:
  - override /hydra/launcher: joblib

resources:
  _target_: tokprep.runtime.Resources
  jobs: 2
  tasks: 1
  workers: auto
  connections: auto
  scratch: null

hydra:
  mode: MULTIRUN  # or else Hydra would ignore the launcher without -m
  launcher:
    n_jobs: ${resources.jobs}
    batch_size: 1
