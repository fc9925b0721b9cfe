"""The work of each command. `command.Command` checks the flags before it imports any of it."""
