"""The proxy process: accepts clients, routes them by db, and delivers pushes."""
