# `make docs` builds this site with Zensical. It first copies the pages to build/pages in the repository's own layout,
# so that the same relative links work in a clone and on the site.
site_name: thinwire
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

theme:
  font: false  # web fonts would come from a third party
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Overview: README.md
  - Fit a model:
      - docs/install.md
      - docs/fitting.md
      - docs/data-files.md
      - docs/formulas.md
      - docs/models.md
      - docs/choosing-a-model.md
      - docs/estimators.md
      - docs/predicting.md
  - Run a study:
      - docs/study.md
      - docs/plans.md
      - docs/sites.md
      - docs/privacy.md
      - docs/exchange.md
  - Run on a cluster:
      - docs/dask-and-spark.md
      - docs/cluster.md
      - docs/large-data.md
      - docs/click-log.md
      - docs/checkpoints.md
  - Train neural networks:
      - docs/pytorch.md
      - docs/pytorch-hook.md
      - docs/pytorch-results.md
  - Methods:
      - docs/choosing-a-method.md
      - docs/auto.md
      - docs/shared-rounds.md
      - docs/certificate.md
      - docs/methods.md
      - docs/comparing.md
      - docs/reproductions.md
  - Reference:
      - docs/api.md
      - docs/benchmarks.md
      - docs/speed.md
      - docs/limits.md
      - CHANGELOG.md
  - Develop:
      - docs/architecture.md
      - docs/extending.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            heading_level: 3
            inherited_members: true
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_source: false
