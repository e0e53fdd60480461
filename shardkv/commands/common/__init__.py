"""What the commands of several types share."""
