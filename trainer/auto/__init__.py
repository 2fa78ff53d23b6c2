"""The recipe auto: choose a start, race its settings within a time limit, train the winner, and judge it."""
