"""Reading audio files, and computing features of their sound. Nothing here imports torch."""
