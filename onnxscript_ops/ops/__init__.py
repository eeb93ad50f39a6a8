"""The translations, one module for each family. Every module here is loaded by the registry."""
