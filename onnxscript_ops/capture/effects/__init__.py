"""What a model does besides computing: its writes, and its calls of the world outside."""
