"""The findings, and their forms: text, JSON, a page and a reproducer."""
