# @package _global_
defaults:
  - override /source: dclm
  - override /tokenizer: llama2

tokenizer: {special_text: token}
sink: {shard_tokens: 1Gi}
shuffle: window
seed: 42
max_tokens: 10Gi
