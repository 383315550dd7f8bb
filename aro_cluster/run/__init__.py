"""A run: its spec, its journal, and what is derived from the journal."""
