defaults:
  - hub
  - _self_

name: HuggingFaceFW/fineweb-edu
config: sample-10BT
languages: en
suggests:
  label: fineweb_edu
