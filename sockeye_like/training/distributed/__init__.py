"""The workers of a run, and how they share the model."""
