"""Files that hold both sides of a corpus: TSV, CSV, JSON Lines, Parquet and TMX."""
