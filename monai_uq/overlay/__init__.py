"""Adding uncertainty to a bundle of someone else, without touching its files."""
