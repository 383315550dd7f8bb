"""What differs between kinds of detector."""
