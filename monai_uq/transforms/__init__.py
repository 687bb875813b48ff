"""Array and dictionary transforms."""
