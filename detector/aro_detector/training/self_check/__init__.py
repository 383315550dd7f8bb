"""Which modes train correctly on a device, found by trying them in another process."""
