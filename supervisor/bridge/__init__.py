"""The process that talks to NATS for a node. Only it imports `nats`, and it keeps nothing that matters."""
