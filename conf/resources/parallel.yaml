# @package _global_
defaults:
  - override /hydra/launcher: joblib

resources:
  _target_: tokprep.runtime.Resources
  jobs: 2  # or tasks, at once
  tasks: 1  # over which one job is spread
  workers: auto  # for each job
  connections: auto  # likewise
  scratch: null

hydra:
  mode: MULTIRUN  # or else Hydra would ignore the launcher without -m
  launcher:
    n_jobs: ${resources.jobs}
    batch_size: 1
