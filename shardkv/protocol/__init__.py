"""RESP, and the text formats used in it: numbers, quoted words and glob patterns. No I/O."""
