"""The sampler and the learner of a Tinker service, for the local backend."""
