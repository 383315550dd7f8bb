"""The programs that `training.py` times. Each takes a `Job` as its argument, and leaves an `Outcome`."""
