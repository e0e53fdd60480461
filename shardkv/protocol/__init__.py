"""RESP and the small text formats that travel in it. No I/O."""
