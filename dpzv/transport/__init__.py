"""Carrying messages: the codec, gRPC, TLS and byte counts."""
