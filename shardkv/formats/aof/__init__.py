"""Append-only logs, ours and Redis's."""
