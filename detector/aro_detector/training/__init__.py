"""One training, its folder and its weights."""
