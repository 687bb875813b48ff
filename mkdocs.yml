site_name: monai_uq
copyright: Research software, not a medical device.
# The README is the first page, and links work alike in the repository and on the site.
docs_dir: .
site_dir: site
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/docs/
  !/assets/
  *.py
  __pycache__/
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins: [search, same-dir]
markdown_extensions: [pymdownx.superfences]
nav:
  - README.md
  - docs/tutorial.md
  - docs/meaning.md
  - Guides:
      - docs/nnunet.md
      - docs/overlay.md
      - docs/drop-in.md
      - docs/python.md
      - docs/saved-predictions.md
      - docs/audit.md
      - docs/findings.md
      - docs/train.md
      - docs/calibrate.md
      - docs/lesions.md
      - docs/review.md
      - docs/corrections.md
      - docs/slicer-and-pacs.md
      - docs/study.md
      - docs/monai-label.md
      - docs/runs.md
  - Evidence:
      - docs/measured.md
      - docs/speed.md
      - docs/stroke-paper.md
      - docs/surface-paper.md
      - docs/data.md
  - Reference:
      - docs/commands.md
      - docs/api.md
      - docs/inputs.md
      - docs/outputs.md
      - docs/sources.md
      - docs/mathematics.md
      - docs/wiring.md
      - docs/development.md
      - CHANGELOG.md
