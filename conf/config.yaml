# tokprep/cli/keys.toml describes each key, and `--help` prints that.
defaults:
  - _self_
  - source: sample
  - tokenizer: gpt2
  - transform: []
  - packer: concat
  - sink: npy
  - resources: local
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

action: build
transform: {}  # filled by the group, as in 'transform=[length,dedup]'
lang: null
seq_len: null
max_tokens: ${oc.select:source.suggests.max_tokens,null}
max_docs: null
max_rows: null
shuffle: none
shuffle_window: 10000
seed: 42
val_fraction: 0
val_tokens: null
val_seed: null
val_per_source: false
after: null
per_file: false
parts: 1
part: null
label: ${oc.select:source.suggests.label,null}
model_id: null

output_dir: null
cache_dir: null
collect_dir: null
overwrite: false
grow: false
reproduce: null

# For plan, inspect, verify and search
text: null
hits: 20
row: null
split: train
report: null
json: false

hydra:
  output_subdir: null  # an output holds its own config
  run:
    dir: .  # a single run writes no log
  sweep:
    dir: outputs/logs/${now:%Y-%m-%d_%H-%M-%S-%f}
  sweeper:
    _target_: hydra_plugins.tokprep_sweeper.TokprepSweeper
  job:
    name: tokprep
    num: 0  # for ${hydra:job.num} outside a sweep
