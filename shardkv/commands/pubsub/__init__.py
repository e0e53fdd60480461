"""Commands that make a client get pushes."""
