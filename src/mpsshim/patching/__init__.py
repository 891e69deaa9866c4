"""Changing another library, and undoing the change. Nothing here imports torch."""
