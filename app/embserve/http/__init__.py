"""The server's HTTP API: its routes, its access checks and its transport."""
