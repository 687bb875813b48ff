"""Moments of sampled probabilities and their decomposition, as pure tensor code."""
