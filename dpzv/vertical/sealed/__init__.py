"""The sealed protocol: a client sends a few bits a row, and nothing else about any row."""
