"""From a prediction to its estimates, its verdict and its scores. Nothing here writes a file."""
