"""The export for llama.cpp and Ollama, and its check in llama.cpp."""
