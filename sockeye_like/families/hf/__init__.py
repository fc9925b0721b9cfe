"""What the families of Hugging Face models share. transformers builds their networks."""
