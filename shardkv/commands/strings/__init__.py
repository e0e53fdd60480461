"""Commands on strings, bitmaps and HyperLogLogs."""
