"""One module per command. They orchestrate, and compute nothing themselves."""
