"""The HTTP server behind the serve command."""
