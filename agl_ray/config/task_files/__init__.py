"""A reader for each kind of task file. `agl_ray.config.tasks` chooses among them."""
