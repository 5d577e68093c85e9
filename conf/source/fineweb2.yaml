defaults:
  - hub

name: HuggingFaceFW/fineweb-2
languages: many
suggests:
  label: fineweb2
