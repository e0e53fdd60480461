"""The worker process: owns some dbs, their expiry cycle and their files."""
