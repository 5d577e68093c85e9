defaults:
  - gpt2

name: togethercomputer/LLaMA-2-7B-32K
