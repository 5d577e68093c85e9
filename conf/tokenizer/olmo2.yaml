defaults:
  - gpt2

name: allenai/OLMo-2-1124-13B
