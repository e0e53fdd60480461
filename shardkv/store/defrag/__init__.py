"""Defragmentation: moves stored objects out of sparse regions of memory."""
