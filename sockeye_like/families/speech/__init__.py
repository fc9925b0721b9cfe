"""What all families of speech models share."""
