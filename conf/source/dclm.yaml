defaults:
  - hub
  - _self_

name: mlfoundations/dclm-baseline-1.0-parquet
languages: en
suggests:
  label: dclm
