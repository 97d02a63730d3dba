"""The `embserve` command. Subcommands delay their heavy imports, so that it starts quickly."""
