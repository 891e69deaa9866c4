"""What happens to a dtype that MPS lacks. `policy.py` decides."""
