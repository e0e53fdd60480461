"""The replication stream as data: merging it, keeping it and splitting it. No sockets."""
