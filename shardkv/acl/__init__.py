"""ACL users and their rules."""
