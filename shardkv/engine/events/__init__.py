"""Messages, keyspace events, invalidations and MONITOR lines."""
