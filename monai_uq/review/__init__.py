"""From one case's maps to numbers that a reader can act on. Pure array code."""
