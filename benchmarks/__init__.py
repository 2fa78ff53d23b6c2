"""Speed and memory, each beside a peer. A package, because pysbd installs one of this name that would hide it."""

from infra import env

env.apply()
