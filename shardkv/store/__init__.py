"""The keyspace: databases, the packed table, deadlines and value types."""
