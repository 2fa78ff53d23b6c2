"""Many runs at once: sweep a loss's settings, and compare losses over seeds. Only the two commands are public."""
