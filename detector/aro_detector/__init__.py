"""Our detectors: models, loss, augmentation, training and evaluation."""
