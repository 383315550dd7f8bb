"""The papers' anchor-based detectors."""
