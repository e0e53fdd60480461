"""The command table, the dispatcher and its gates, and the commands about a connection."""
