"""Who works on the cases of a batch: this process, other processes on this machine, or a cluster."""
