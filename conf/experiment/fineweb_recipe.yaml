# @package _global_
defaults:
  - override /source: files
  - override /transform: [domains, language, gopher_repetition, gopher_quality, c4, fineweb_lines, near_dedup, pii]

lang: en
transform:
  domains:
    path: []  # no list comes with tokprep
  language:
    model: https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
