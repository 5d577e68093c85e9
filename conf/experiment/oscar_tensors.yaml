# @package _global_
defaults:
  - override /source: oscar
  - override /sink: torch

source: {join: null}
tokenizer: {special_text: token, add_eos: false}
label: oscar
max_docs: 2M
max_tokens: 100M
