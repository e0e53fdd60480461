"""What the proxy and the workers share: the event loop, connections and their sockets."""
