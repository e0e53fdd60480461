"""The hash table. It is private to `store`."""
