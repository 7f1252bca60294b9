"""Pages for people: what the data looks like, what memory a run needs, and how it went."""
