"""Input transformation defenses, which the victim applies to its source views."""
