"""Commands about the connection itself."""
