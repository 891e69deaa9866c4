"""Helpers that the patches share. Patches never import each other."""
