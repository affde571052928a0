site_name: jembed
site_description: Fast embedding tables for JAX on CPUs and GPUs
strict: true

theme:
  name: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions:
              - scripts/griffe_extension.py:
                  returned_classes: [CollectionTable, Flush, Plan, Prefetcher, TierStats]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false # tests/docs checks them, with those that Flax adds.
            docstring_section_style: list
            filters: ["!."] # Only the members that a page lists are shown.
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

markdown_extensions:
  - toc:
      permalink: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/choosing.md
      - how-to/lookups.md
      - how-to/sequences.md
      - how-to/training.md
      - how-to/scoring.md
      - how-to/language-models.md
      - how-to/other-frameworks.md
      - how-to/collections.md
      - how-to/sharding.md
      - how-to/offloading.md
      - how-to/virtual-tables.md
      - how-to/recovery.md
      - how-to/saving.md
      - how-to/checkpoint-manager.md
      - how-to/warm-start.md
      - how-to/serving.md
      - how-to/server.md
      - how-to/deltas.md
      - how-to/production.md
      - how-to/migrating.md
      - how-to/examples.md
      - how-to/troubleshooting.md
  - API reference:
      - reference/index.md
      - reference/lookups.md
      - reference/scoring.md
      - reference/inputs.md
      - reference/modules.md
      - reference/training.md
      - reference/sharding.md
      - reference/offloading.md
      - reference/saving.md
      - reference/linen.md
      - reference/errors.md
  - More reference:
      - settings.md
      - formats.md
      - performance.md
  - Internals:
      - Architecture: internals.md
      - gpu.md
