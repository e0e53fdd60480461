"""Running as a service: listening sockets, systemd, daemonizing and containers."""
