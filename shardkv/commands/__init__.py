"""The commands: each one's declaration and handler, by family."""
