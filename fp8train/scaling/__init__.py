"""Scale state: how a cast uses it, when a step advances it, and how it is saved."""
