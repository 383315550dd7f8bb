"""From decoded images to augmented batches on the device."""
