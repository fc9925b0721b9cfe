"""The vocabulary of all other packages: errors, protocols, callbacks and results. Nothing here imports torch."""
