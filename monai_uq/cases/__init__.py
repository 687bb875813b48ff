"""Finding cases in folders, data sets and lists."""
