"""What all families of text models share."""
