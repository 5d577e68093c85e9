defaults:
  - hub
  - _self_

name: HuggingFaceFW/fineweb-2
languages: many
suggests:
  label: fineweb2
