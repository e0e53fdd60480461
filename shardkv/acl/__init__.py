"""Users and their rules."""
