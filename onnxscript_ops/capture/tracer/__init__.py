"""One trace: its guards, the sizes that it reads, and the regions that become bodies."""
