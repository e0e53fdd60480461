"""Directives: their declarations, and reading and writing them."""
