"""float16, node by node and weight by weight, in the finished graph."""
