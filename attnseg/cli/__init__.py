"""The `attnseg` command. Each subcommand's module parses, calls a workflow, and prints."""
