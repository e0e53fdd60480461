"""The data directory: loading, saves, rewrites and backups."""
