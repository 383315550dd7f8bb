"""From decoded images to augmented batches on the device."""

MAX_STRIDE = 32
"""The sides of a network's input are multiples of this."""
