"""Being a process: start-up, logging and the C heap."""
