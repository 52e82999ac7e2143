"""The paper's tables, and the plan of the training and attack runs that reproduce them."""
