# `make docs` builds the manual into build/site. It loads nothing from other hosts.
site_name: netkiln
site_description: Neural networks whose whole training step compiles to native vector code
site_dir: build/site
strict: true
use_directory_urls: false
hooks:
  - docs/tools/root_pages.py
  - docs/tools/reference.py
exclude_docs: tools/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.top]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: deep orange
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: deep orange

extra_css: [site.css]

plugins:
  - search

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Home: README.md
  - Getting started:
      - install.md
      - Images: tutorials/images.md
      - A table: tutorials/table.md
      - An agent, to C: tutorials/agent.md
      - switching.md
  - Building models:
      - graphs.md
      - layers.md
      - preprocessors.md
      - sequences.md
      - masks.md
      - inspecting.md
  - Data:
      - data.md
      - tables.md
      - sklearn.md
      - series.md
      - augmentation.md
  - Training:
      - training.md
      - More losses: losses.md
      - optimizers.md
      - distributed.md
  - Your own code:
      - extending.md
      - loops.md
  - Agents:
      - reinforcement.md
      - environments.md
      - experiments.md
  - Saving and shipping:
      - saving.md
      - formats.md
      - deployment.md
      - onnx-export.md
  - Bringing a model:
      - pytorch.md
      - onnx-import.md
      - dl4j.md
      - bigdl.md
  - Running:
      - settings.md
      - performance.md
      - precision.md
      - gpu.md
      - process.md
  - API: # docs/tools/reference.py adds a page for each section of api.md
      - All names: api.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
      - corpus.md
