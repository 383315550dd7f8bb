"""What a staged search needs of aro's own detectors: the choices, their values, and what is known of them."""
