"""What runs commands: their declarations, the dispatcher and its gates."""
