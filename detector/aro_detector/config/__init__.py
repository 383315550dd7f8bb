"""Settings and hyperparameters. Nothing here imports torch."""
