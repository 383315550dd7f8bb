"""The driver: the one process that runs a search, and all that it decides. Nothing here imports Ray.

`Driver` holds the run's `Lease`, the `Coordinator` that chooses trials and records their results, and the
`Publisher` of the log and tables. `trial.py` is the other side: what a worker does with a trial.
"""
