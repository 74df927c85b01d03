"""The web page, and the JSON that it reads. It only ever reads."""

from agl_ray.dashboard.routes import dashboard_app, dashboard_routes
from agl_ray.dashboard.views import views_of_store

__all__ = ["dashboard_app", "dashboard_routes", "views_of_store"]
