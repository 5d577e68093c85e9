defaults:
  - gpt2
  - _self_

name: togethercomputer/LLaMA-2-7B-32K
