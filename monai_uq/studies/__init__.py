"""Statistics over finished runs: change, groups, comparison and drift."""
