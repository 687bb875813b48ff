"""Predicting, calibrating and evaluating: a runner for one case, and a plain loop over many."""
