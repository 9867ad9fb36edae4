"""Platform-specific implementations of the operations. Only `attnseg.ops` imports them."""
