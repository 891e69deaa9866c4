"""What the shim changed, and at which line. Nothing here imports torch."""
