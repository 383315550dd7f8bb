"""The training step and the validation, built once and reused."""
