"""The replicator: a child that owns the replication ids, offsets, backlogs and sockets.

It is started when first needed. docs/architecture.md has the design.
"""
