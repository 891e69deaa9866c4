"""The second policy: true float64 lives on the CPU, and the program is told that it is on `mps`."""
