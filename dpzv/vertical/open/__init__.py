"""The open protocol: clients upload embeddings, and get clipped, noised replies."""
