"""Plain text with some of its words hidden, for masked language modeling."""
