"""Check an op on MPS against the CPU. `verify` reports what this finds, and `heal` repairs it."""
