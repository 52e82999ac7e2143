"""Every stored format of a run: its directory, fingerprint, manifest, results and log."""
