"""The calls by which a dtype reaches MPS. Each parses its arguments and asks the policy."""
