"""MCP servers as supervised actors, and their tools for agents. Only a server's process needs the SDK."""
