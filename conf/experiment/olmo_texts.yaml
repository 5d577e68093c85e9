# @package _global_
defaults:
  - override /source: tokens
  - override /tokenizer: olmo2
  - override /sink: text

source: {dtype: uint32}
tokenizer: {special_text: token}
seq_len: 100
max_rows: 50001
per_file: true
