"""The parts of benchmarks/search.py: problems, tuners, and the simulated workers that run them."""
