site_name: torchbnp
site_description: Bayesian nonparametrics for PyTorch
site_dir: build/site
use_directory_urls: false  # so that the site also opens straight from its folder

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.top]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
hooks: [docs/hooks.py]

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/hooks.py:FromSphinx]
            filters: ["!^_", "!^(get_extra_state|set_extra_state|extra_repr|load_state_dict)$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - choosing.md
  - Mixtures:
      - mixtures.md
      - hdp-mixtures.md
      - families.md
      - missing-data.md
      - writing-a-family.md
      - scale.md
      - mixtures-pyro.md
      - mixtures-method.md
  - Topics:
      - topics.md
      - topics-method.md
  - Gaussian processes:
      - gp.md
      - gp-kernels.md
      - gp-pytorch.md
  - In your own models:
      - in-your-network.md
      - in-your-pyro-model.md
  - Everyday tools:
      - scikit-learn.md
      - saving.md
      - plots.md
      - gpu.md
  - Probability:
      - distributions.md
      - processes.md
      - large_deviations.md
      - mathematics.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/mixtures.md
      - benchmarks/hdp-mixtures.md
      - benchmarks/scale.md
      - benchmarks/families.md
      - benchmarks/topics.md
      - benchmarks/gp.md
      - benchmarks/nn.md
      - benchmarks/processes.md
      - benchmarks/gpu.md
      - benchmarks/calls.md
  - API reference:
      - api/mixtures.md
      - api/families.md
      - api/gp.md
      - api/nn.md
      - api/pyro.md
      - api/estimators.md
      - api/saving.md
      - api/plot.md
      - api/distributions.md
      - api/processes.md
