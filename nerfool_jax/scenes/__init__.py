"""The `Scene` record, dataset readers, image I/O and procedural scenes."""
