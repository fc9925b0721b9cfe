"""The commands. Each checks its flags before it imports torch."""
