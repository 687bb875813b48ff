"""A MONAI Label app. Only ``app`` and ``tasks`` need MONAI Label."""
