"""The workflow as MONAI's evaluators, and what a bundle's config calls at its start."""
