"""From text to sentences, tokens and ids, and back. Nothing here imports torch."""
