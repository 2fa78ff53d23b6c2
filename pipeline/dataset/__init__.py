"""The stored data set and its reader."""
