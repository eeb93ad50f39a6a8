"""Matrix algorithms, for real and complex stacks in the layout that `stacks` describes."""
