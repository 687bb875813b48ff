"""Networks, heads and their stored weights."""
