"""One predicted case: its structures, its measures, and the way back to the input's grid."""
