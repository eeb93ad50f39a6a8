"""Whether our graphs work wherever the stock exporter's do."""
