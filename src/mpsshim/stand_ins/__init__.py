"""Plain PyTorch in place of packages that need CUDA, for those that `MPSSHIM_STAND_INS` names."""
