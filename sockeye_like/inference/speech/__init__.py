"""Transcribing and aligning speech."""
