"""The functions behind the commands. Each checks its arguments before it imports JAX."""
