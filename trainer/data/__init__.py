"""A global batch is a pure function of (data sets, seed, step). There is no loader state."""
