"""What a model is tried on: inputs from files, from a seed, and at other sizes."""
