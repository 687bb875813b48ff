"""Predicting, calibrating and evaluating: a plain loop over many cases, and all that it writes."""
