"""An attack is a threat, an objective, a target and a recipe, passed to one loop."""
