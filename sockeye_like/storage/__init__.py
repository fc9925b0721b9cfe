"""Files and folders: models, weights, checksums, locks, text and outputs."""
