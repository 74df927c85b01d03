"""The run folder as an actor, for the nodes that do not share its disk."""

from agl_ray.cluster.pulse import Pulse
from agl_ray.cluster.site import Depot, Site


class DepotActor(Depot):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        Pulse(site, "depot").progress = lambda: None
