"""Tasks whose answers are stretches of the text: tagging and extraction."""
