"""Splits, patches, phantoms and weights files."""
