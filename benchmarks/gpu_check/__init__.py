"""The program behind `benchmarks/gpu-check`."""
