"""Whisper and the wav2vec2 family, which transformers builds. Only these modules need that library."""
