"""What veRL needs to train on a CPU."""
