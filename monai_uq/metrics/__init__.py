"""Scores of predictions and of their uncertainty."""
