"""A run's newest metrics, on the Prometheus endpoint of the driver's Ray node."""

import ray
from ray.util.metrics import Gauge

from agl_ray.loop.run_folder import RunFolder
from agl_ray.serving import url_of
from agl_ray.types.training import Metrics


def export_to_prometheus(run: RunFolder) -> None:
    """A metric's key is a label, since the names of reward parts are the user's."""
    gauge = Gauge("agl_metric", "The newest value of each key of an agl-ray run's metrics.", ("run", "key"))

    def publish(step: int, metrics: Metrics) -> None:
        for key, value in (metrics | {"step": run.steps[-1]["step"]}).items():
            gauge.set(value, {"run": run.path.name, "key": key})

    run.listeners.append(publish)
    here = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    run.register("metrics", 0, f"{url_of(here['NodeManagerAddress'], here['MetricsExportPort'])}/metrics")
