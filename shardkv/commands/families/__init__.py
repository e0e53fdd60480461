"""The commands on keys and values: a file, or a few, for each type."""
