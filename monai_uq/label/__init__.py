"""A MONAI Label app. Only ``app`` and ``tasks`` import MONAI Label."""
