"""Tracing or compiling the model, and checking the result against the eager model."""
