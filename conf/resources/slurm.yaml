# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

resources:
  _target_: tokprep.runtime.Slurm
  tasks: 1
  partition: null
  account: null
  time_min: 240
  cpus: 4
  mem_gb: 8
  array_width: 64
  requeues: 20
  workers: auto
  connections: auto
  scratch: null

hydra:
  mode: MULTIRUN  # or else Hydra would ignore the launcher without -m
  launcher:
    partition: ${resources.partition}
    account: ${resources.account}
    timeout_min: ${resources.time_min}
    cpus_per_task: ${resources.cpus}
    mem_gb: ${resources.mem_gb}
    array_parallelism: ${resources.array_width}
    max_num_timeout: ${resources.requeues}
    signal_delay_s: 30
