"""The operating system: processes, sockets, locks and the state directory."""
