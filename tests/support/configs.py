"""Configs and learners as a run makes them: through the algorithm that the config names."""

from agl_ray.algorithm.weight_training import load_algorithm


def load_config(source, overrides=()):
    return load_algorithm(source, overrides).config


def learner_of(config, *arguments, **options):
    from agl_ray.training.learner.learner import Learner

    return Learner(config, load_algorithm(config).objective(), *arguments, **options)
