"""Queries with their documents, for embedding models and rerankers."""
