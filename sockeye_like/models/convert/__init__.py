"""Other programs' formats: Sockeye's is read, and CTranslate2's and transformers' are written."""
