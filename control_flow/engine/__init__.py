"""What happens inside one op actor: calls, cells and strands, driven by messages."""
