"""What is timed: pretrained models, and blocks that are common in them."""
