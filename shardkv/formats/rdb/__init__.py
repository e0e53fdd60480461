"""Redis's snapshot format, and DUMP payloads."""
