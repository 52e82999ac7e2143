"""Perturbs every image of a capture: the schedule, the optimization and the scoring."""
