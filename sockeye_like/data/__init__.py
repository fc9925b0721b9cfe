"""Text and audio, and what both share: the memory-mapped corpus and the batch plan. No torch."""
