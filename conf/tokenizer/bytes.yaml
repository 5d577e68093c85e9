defaults:
  - gpt2
  - _self_

name: bytes  # each byte is its own id, and 256 is the EOS
