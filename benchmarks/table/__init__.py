"""The table of real trainings, from which the search learns what to expect of detectors."""
