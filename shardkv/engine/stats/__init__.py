"""What each process counts and times."""
