"""Statistics over finished runs: change, groups, drift, and the comparison of runs."""
