"""Run a program on the GPU and on the CPU, and say whether they agree. It is imported on use."""
