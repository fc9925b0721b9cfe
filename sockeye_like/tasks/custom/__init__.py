"""A custom model and data, for `Trainer`."""
