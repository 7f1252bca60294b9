"""Questions about passages, for extractive question answering."""
