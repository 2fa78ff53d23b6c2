"""Speed and memory, each beside a peer. A package, because pysbd installs one of this name that would hide it."""

from pathlib import Path

from infra import env

SMALL = str(Path(__file__).with_name("small.yaml"))  # for --config

env.apply()
