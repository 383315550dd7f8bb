"""The search itself, as ask and tell. It does no I/O and knows nothing of Ray or detectors."""

DEFAULT_POPULATION = 6
