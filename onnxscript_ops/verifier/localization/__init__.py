"""From outputs that differ to the operator that is wrong, and to whose fault that is."""
