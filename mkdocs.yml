site_name: bayesuq
site_description: One NumPyro model, every practical way to get its uncertainty, and which to trust.
strict: true
use_directory_urls: false # The built site opens from disk, and raw HTML links keep their depth.
docs_dir: build/manual # docs/stage.py fills it, in the repository's layout.
extra_css: [docs/site.css]

theme:
  variant: classic
  font: false
  palette: { primary: blue grey, accent: blue }
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  invalid_links: true
  invalid_link_anchors: true

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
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

nav:
  - Home: README.md
  - Start:
      - docs/fitting.md
      - docs/verdicts.md
      - docs/methods.md
  - Tasks:
      - docs/effects.md
      - docs/groups.md
      - docs/series.md
      - docs/trained.md
      - docs/intervals.md
      - docs/paper.md
      - docs/migrating.md
  - Notebooks:
      - notebooks/tour.md
      - The methods in pictures: notebooks/uncertainty.md
      - A hierarchical model: notebooks/hierarchical.md
      - From prior to stacked prediction: notebooks/workflow.md
      - Effects on a vote: notebooks/effects.md
      - Forecasts: notebooks/series.md
      - A network classifier: notebooks/classifier.md
      - Your own method: notebooks/own_method.md
  - Models:
      - docs/models.md
      - docs/checking.md
      - docs/model-choice.md
      - docs/predicting.md
      - docs/conformal.md
  - Methods:
      - docs/samplers.md
      - docs/approximations.md
      - docs/hierarchies.md
      - docs/networks.md
      - docs/comparing.md
      - docs/metrics.md
      - docs/sbc.md
      - docs/extending.md
  - Reference:
      - docs/thresholds.md
      - docs/tuning.md
      - docs/command.md
      - docs/studies.md
      - docs/clusters.md
      - docs/saving.md
      - CHANGELOG.md
  - Measurements:
      - docs/performance.md
      - reports/README.md
      - reports/digits/README.md
      - reports/fashion/README.md
      - reports/uci/README.md
      - reports/failures/README.md
      - reports/failures/generated/README.md
      - reports/conformal/README.md
      - reports/series/README.md
  - API reference:
      - docs/api/index.md
      - docs/api/methods.md
      - docs/api/metrics.md
      - docs/api/plots.md
  - Project:
      - docs/architecture.md
      - docs/developing.md
