"""Samplers that wrap MONAI's inferers."""
