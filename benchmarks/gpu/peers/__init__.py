"""How each peer is called."""
