"""Data set layouts, splits, input checks and phantoms."""
