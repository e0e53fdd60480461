"""What one process counts and measures."""
