"""Hugging Face text models, such as Marian, NLLB, T5 and Llama."""
