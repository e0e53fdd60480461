"""What the proxy and the workers share: connections, the turn, links and messages."""
