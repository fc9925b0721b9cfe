"""The workers of a run, and how they share its work."""
