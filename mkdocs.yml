site_name: tokprep
site_description: Turn text corpora into the token files that language models train on.
strict: true
use_directory_urls: false

theme:
  name: material
  font: false  # The theme would load its fonts from Google.
  features: [navigation.sections, content.code.copy]

extra_css: [style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members: false  # Only some methods are public, so each page names them.
            heading_level: 3
            show_root_heading: true
            show_bases: false
            show_source: false
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            line_length: 80

nav:
  - index.md
  - Guides:
      - guides/own-files.md
      - guides/hub.md
      - guides/crawl.md
      - guides/fine-tuning.md
      - guides/series.md
      - guides/cluster.md
      - guides/trainer.md
  - Reference:
      - reference/glossary.md
      - reference/commands.md
      - reference/keys.md
      - reference/sources.md
      - reference/transforms.md
      - reference/tokenizers.md
      - reference/conversations.md
      - reference/shaping.md
      - reference/formats.md
      - reference/outputs.md
      - reference/actions.md
      - reference/clusters.md
      - reference/experiments.md
      - reference/training.md
      - reference/extending.md
      - Python API:
          - reference/api.md
          - reference/api/tokprep.md
          - reference/api/reading.md
          - reference/api/sources.md
          - reference/api/transforms.md
          - reference/api/packers.md
          - reference/api/sinks.md
          - reference/api/settings.md
  - Design:
      - design/architecture.md
      - design/exactness.md
      - design/benchmarks.md
