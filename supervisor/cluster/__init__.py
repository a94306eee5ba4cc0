"""The core's dealings with other nodes. It decides, and the bridge does the talking."""

from .member import ClusterMember

__all__ = ["ClusterMember"]
