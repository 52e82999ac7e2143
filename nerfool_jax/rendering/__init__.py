"""Novel view rendering and chunked ray gradients, for any model."""
