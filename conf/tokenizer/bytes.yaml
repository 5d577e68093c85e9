defaults:
  - gpt2
  - _self_

name: bytes
