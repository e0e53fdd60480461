"""Strings that are edited in place."""
