"""Ignite handlers for training and evaluation."""
