defaults:
  - hub
  - _self_

name: HuggingFaceFW/fineweb
config: sample-10BT
languages: en
suggests:
  label: fineweb
