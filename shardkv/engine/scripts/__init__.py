"""Caching and running scripts and functions."""
