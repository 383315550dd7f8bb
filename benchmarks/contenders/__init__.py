"""The programs that `contest.py` times. Each takes a `Job` as its argument, and leaves an `Outcome`."""
