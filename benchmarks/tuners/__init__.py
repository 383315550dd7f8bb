"""The parts of benchmarks/search.py: problems, tuners, and the clock on which they meet."""
