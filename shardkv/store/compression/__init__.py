"""Compression of values that have gone cold. compressor.py explains the mechanism."""
