"""Commands for scripts and functions."""
