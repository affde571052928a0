site_name: jembed
site_description: Fast embedding tables for JAX on CPUs and GPUs
strict: true

theme:
  name: readthedocs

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
      - how-to/training.md
      - how-to/scoring.md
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
