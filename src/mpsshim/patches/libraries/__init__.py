"""Patches of libraries other than torch, one module for each."""
