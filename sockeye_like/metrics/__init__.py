"""BLEU, chrF, TER, ROUGE and error rates, and the report that compares systems."""
