"""The `ensue` command."""
