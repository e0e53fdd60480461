"""A Redis-compatible server that gives each database its own worker process."""
