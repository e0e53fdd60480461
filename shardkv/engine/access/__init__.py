"""Authentication and ACL checks."""
