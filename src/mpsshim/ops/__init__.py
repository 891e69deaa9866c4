"""Ways to run an op that MPS lacks, refuses or gets wrong."""
