"""RDB and AOF: bytes in and bytes out."""
