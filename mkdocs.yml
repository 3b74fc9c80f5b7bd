site_name: bayesuq
site_description: One NumPyro model, every practical way to get its uncertainty, and which to trust.
strict: true
use_directory_urls: false # The built site opens from disk, and raw HTML links keep their depth.
hooks: [docs/hooks.py] # Every path below starts at the repository's root.
watch: [README.md, bayesuq, notebooks, reports]
extra_css: [docs/site.css]

theme:
  name: material
  font: false
  palette: { primary: blue grey, accent: blue }
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  nav: { omitted_files: warn }
  links: { absolute_links: warn, anchors: warn, unrecognized_links: warn }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      markdown_cell_processor: mkdocs
      no_prompt: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

# A study's own pages are reached from its README.
not_in_nav: |
  /reports/*/**

nav:
  - Home: README.md
  - Notebooks:
      - notebooks/tour.ipynb
      - The methods in pictures: notebooks/uncertainty.ipynb
      - A hierarchical model: notebooks/hierarchical.ipynb
      - From prior to stacked prediction: notebooks/workflow.ipynb
      - A network classifier: notebooks/classifier.ipynb
      - Your own method: notebooks/own_method.ipynb
  - Guide:
      - docs/models.md
      - docs/hierarchies.md
      - docs/series.md
      - docs/checking.md
      - docs/methods.md
      - docs/verdicts.md
      - docs/predicting.md
      - docs/conformal.md
      - docs/comparing.md
      - docs/model-choice.md
      - docs/metrics.md
      - docs/sbc.md
      - docs/command.md
      - docs/studies.md
      - docs/clusters.md
      - docs/saving.md
  - Methods:
      - docs/samplers.md
      - docs/variational.md
      - docs/laplace.md
      - docs/ensembles.md
      - docs/networks.md
      - docs/extending.md
  - Measurements:
      - docs/performance.md
      - reports/README.md
      - reports/digits/README.md
      - reports/uci/README.md
      - reports/failures/README.md
      - reports/failures/generated/README.md
      - reports/conformal/README.md
  - API reference:
      - docs/api/index.md
      - docs/api/methods.md
      - docs/api/metrics.md
      - docs/api/plots.md
  - Project:
      - docs/architecture.md
      - docs/developing.md
