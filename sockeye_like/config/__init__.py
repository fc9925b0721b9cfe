"""Settings as frozen dataclasses. Nothing here imports torch."""
