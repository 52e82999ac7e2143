"""Builds scenes, models, attacks, defenses and datasets from a config."""
