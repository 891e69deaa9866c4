site_name: mpsshim
site_description: Run unmodified PyTorch code on Apple's GPU
use_directory_urls: false  # so that the built site can be opened from a folder
theme:
  name: readthedocs
  navigation_depth: 2
markdown_extensions:
  - tables
  - toc:
      permalink: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - User's guide:
      - Getting started: index.md
      - cell2location and scvi-tools: guide/recipes/cell2location.md
      - sbi and nflows: guide/recipes/sbi.md
      - DeepSensor: guide/recipes/deepsensor.md
      - GPyTorch and BoTorch: guide/recipes/gpytorch.md
      - Mixed precision: guide/recipes/mixed-precision.md
      - guide/trust.md
      - guide/messages.md
      - guide/errors.md
      - guide/cuda.md
      - guide/devices.md
      - guide/sparse-and-parallel.md
      - GPU memory: guide/memory.md
      - guide/upgrading.md
  - Maintainer's reference:
      - reference/usage.md
      - reference/patches.md
      - reference/faults.md
      - reference/precision.md
      - reference/report.md
      - reference/compare.md
      - reference/checking.md
      - reference/testing.md
      - reference/simulator.md
      - reference/benchmarks.md
      - reference/architecture.md
