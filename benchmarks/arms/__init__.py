"""The ways to spend a given time on a dataset that `head_to_head.py` compares."""
