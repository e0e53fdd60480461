"""Being a service: sockets, systemd, daemonizing and containers."""
