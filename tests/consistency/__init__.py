"""Holds every overload against PyTorch, on the samples of its OpInfo database."""
