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
  !/bundles/
  /bundles/*/*
  !/bundles/*/docs/README.md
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
plugins:
  - search
  - same-dir
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      include_source: true
      cache: false
extra_css: [docs/site.css]
markdown_extensions: [pymdownx.superfences]
nav:
  - README.md
  - Start with what you have:
      - A MONAI network or bundle: docs/drop-in.md
      - An nnU-Net: docs/nnunet.md
      - Masks from any tool: docs/saved-predictions.md
      - Labels to check: docs/audit.md
      - Nothing yet (tutorial): docs/tutorial.md
  - The two papers:
      - docs/uncertainty.ipynb
      - docs/stroke-paper.md
      - docs/surface-paper.md
  - Guides:
      - docs/meaning.md
      - docs/calibrate.md
      - docs/lesions.md
      - docs/review.md
      - docs/study.md
      - docs/python.md
      - docs/train.md
      - docs/runs.md
      - docs/slicer-and-pacs.md
      - docs/monai-label.md
  - Evidence:
      - docs/measured.md
      - docs/speed.md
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
  - Bundles:
      - hippocampus_uq: bundles/hippocampus_uq/docs/README.md
      - lung_nodule_uq: bundles/lung_nodule_uq/docs/README.md
      - stroke_lesion_uq: bundles/stroke_lesion_uq/docs/README.md
      - cardiac_contour_ppca: bundles/cardiac_contour_ppca/docs/README.md
      - hippocampus_surface_ppca: bundles/hippocampus_surface_ppca/docs/README.md
