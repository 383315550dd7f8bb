"""What decides and records a search, without Ray."""
