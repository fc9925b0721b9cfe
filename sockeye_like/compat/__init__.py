"""Sockeye's flags and files."""
