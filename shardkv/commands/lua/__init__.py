"""Running scripts and functions as commands."""
