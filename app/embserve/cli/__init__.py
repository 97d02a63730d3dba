"""The `embserve` command, one file for each subcommand."""
