"""What clients are sent unasked: pub/sub, keyspace events, invalidations and MONITOR."""
