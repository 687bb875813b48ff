"""Each kind of model, behind one interface."""
