"""Mixed precision: autocast, half-precision weights and Apex."""
