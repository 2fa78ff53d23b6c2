"""Ray: connecting to it, and checking that the cluster can do what is asked. Ray is imported only when it is used."""

from infra.cluster.capacity import Room, has_gpus, nodes, require, room_for
from infra.cluster.connection import connect, is_private
from infra.cluster.shared_paths import require_shared

__all__ = ["Room", "connect", "has_gpus", "is_private", "nodes", "require", "require_shared", "room_for"]
