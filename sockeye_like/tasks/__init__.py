"""The only place where data, model, loss and search meet."""
