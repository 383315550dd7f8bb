"""The networks, composed from shared blocks."""
