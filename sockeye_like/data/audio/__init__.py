"""Manifests, audio, filterbanks and the prepared speech corpus."""
