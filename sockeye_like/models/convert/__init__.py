"""Other programs' weights: Sockeye's are read, and CTranslate2's written."""
