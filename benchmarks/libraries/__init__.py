"""Other libraries' models, as they come, through our exporter and both stock ones."""
