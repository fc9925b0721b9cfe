"""Finding likely outputs."""
