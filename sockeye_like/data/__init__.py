"""Text, vocabularies, subwords, the mapped corpus and the batch plan."""
