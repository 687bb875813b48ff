"""A MONAI Label app. Only ``app``, ``tasks``, ``archive``, ``dicomweb`` and ``children`` need its packages."""
