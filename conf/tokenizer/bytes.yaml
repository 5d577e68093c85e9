defaults:
  - gpt2

name: bytes  # each byte is its own id, and 256 is the EOS
