"""Parallel text, tokenizers, vocabularies and the prepared text corpus."""
