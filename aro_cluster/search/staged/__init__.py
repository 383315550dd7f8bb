"""A search that also chooses the network, size and length: it races, tunes small, and finishes large."""
