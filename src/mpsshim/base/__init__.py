"""Settings, versions, errors and output. Nothing here imports torch."""
