defaults:
  - hub

name: HuggingFaceFW/fineweb-edu
config: sample-10BT
languages: en
suggests:
  label: fineweb_edu
