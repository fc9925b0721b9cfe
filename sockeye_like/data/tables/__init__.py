"""The one reader of corpora, glossaries and manifests. `formats` has a line for each kind of file."""
