"""Translation and language modeling. A language model is a translation model whose source is empty."""
