"""The outputs of a run on disk, and the one reader of them."""
