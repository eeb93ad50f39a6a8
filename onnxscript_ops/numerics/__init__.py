"""Series, approximations and factorizations that several operators share."""
