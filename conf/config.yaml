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

action: build  # or plan, inspect, verify, search
transform: {}  # filled by the group, as in 'transform=[length,dedup]'
lang: null
seq_len: null
max_tokens: ${oc.select:source.suggests.max_tokens,null}
max_docs: null
max_rows: null
shuffle: none  # or window, global
shuffle_window: 10000
seed: 42
val_fraction: 0
val_tokens: null
val_seed: null  # by default, seed
val_per_source: false
after: null  # outputs whose documents to leave out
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
hits: 20  # how many to show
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
  help:
    template: |
      tokprep turns text corpora into the token files that language models train on.

      == Examples (in a checkout, `python run.py` in place of `tokprep`) ==
      tokprep
      tokprep source=oscar lang=fr,zh -m
      tokprep source=files source.path=data/ tokenizer.name=EleutherAI/pythia-70m sink=megatron max_tokens=10B
      tokprep source=files source.path=data/ seq_len=512,1024,2048 packer=best_fit -m
      tokprep source=fineweb_edu shuffle=global packer=best_fit seq_len=4096 resources=slurm resources.tasks=32
      tokprep source.path=data/ 'transform=[length,dedup,decontaminate]' transform.decontaminate.path=benchmarks/
      tokprep action=plan tokenizer=gpt2,olmo2 lang=fr,zh -m
      tokprep action=verify output_dir=outputs/NAME

      == Groups (GROUP=OPTION) ==
      $APP_CONFIG_GROUPS
      == Keys (KEY=VALUE; a group's keys depend on its option, so try `sink=parquet --help`) ==
      $CONFIG
