"""Readers of every format, and the one writer."""
