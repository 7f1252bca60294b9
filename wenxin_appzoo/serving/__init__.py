"""A model behind HTTP: OpenAI's routes or its task's own, over an engine that batches them."""
