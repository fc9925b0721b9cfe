"""wav2vec2 and its relatives, such as HuBERT, WavLM and XLS-R."""
