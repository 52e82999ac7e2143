"""The model protocol, the built-in architectures, their registry and serialization."""
