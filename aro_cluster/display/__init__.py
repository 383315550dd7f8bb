"""What is shown on a terminal, by the commands and by the Python API."""
