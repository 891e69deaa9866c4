"""Find the patches, keep each in its state, and report at exit. Nothing here imports torch."""
