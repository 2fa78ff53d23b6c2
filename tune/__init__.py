"""Many runs at once: sweep a loss's settings, and compare losses over seeds. Only the two commands are public."""

import infra  # noqa: F401 (turns off the libraries' outside contacts before any of them loads)
