"""The viewer in which a finished run is reviewed."""
