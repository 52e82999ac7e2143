"""Speed, parity and attack strength against the PyTorch references. See docs/performance.md."""
