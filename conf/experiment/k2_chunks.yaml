# @package _global_
defaults:
  - override /source: files
  - override /tokenizer: k2
  - override /sink: jsonl

tokenizer: {special_text: token}
seq_len: 2048
per_file: true
