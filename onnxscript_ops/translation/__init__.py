"""The walk over a captured program, which records the translation of each call."""
