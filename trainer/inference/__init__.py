"""A finished model at work on a data set: embedding it, and searching it."""
