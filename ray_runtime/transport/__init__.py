"""How messages and tensors get from one process to another."""
