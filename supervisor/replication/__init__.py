"""The supervisor's side of replication: roles, snapshots for replicas, and loading a master's."""
