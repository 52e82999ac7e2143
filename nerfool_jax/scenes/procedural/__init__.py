"""Ray-traced scenes that need no download."""
