"""Losses. Each returns sums, which the trainer divides."""
