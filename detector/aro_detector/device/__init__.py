"""The CPU or GPU: its memory, streams, precision and compiler."""
