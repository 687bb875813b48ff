"""What every other part stands on: errors, atomic files, processes and grids."""
