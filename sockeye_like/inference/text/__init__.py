"""Translating and scoring text."""
