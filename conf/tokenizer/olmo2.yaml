defaults:
  - gpt2
  - _self_

name: allenai/OLMo-2-1124-13B
