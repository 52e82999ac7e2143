"""Model-independent training: loop, train step, losses, optimizer, data loader and checkpoints."""
