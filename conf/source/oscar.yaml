defaults:
  - hub
  - _self_

name: oscar-corpus/mOSCAR
languages: many
suggests:
  label: oscar
  max_tokens: 100M
