defaults:
  - hub

name: HuggingFaceFW/fineweb
config: sample-10BT
languages: en
suggests:
  label: fineweb
