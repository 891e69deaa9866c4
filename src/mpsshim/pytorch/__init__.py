"""How torch works inside: schemas, kernels, operands and private names."""
