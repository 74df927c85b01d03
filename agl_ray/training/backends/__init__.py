"""Backends start a run's components, and sample and train for the loop."""
