"""The learner: one rank of training, as a plain class."""
