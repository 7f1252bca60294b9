"""Linear layers in 8 or 4 bits, put into a built network from outside."""
