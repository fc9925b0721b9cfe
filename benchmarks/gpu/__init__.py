"""The whole check of a GPU: right results first, then speed. It needs no network and no data."""
