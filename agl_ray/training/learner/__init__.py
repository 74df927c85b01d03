"""The learner: one rank of FSDP training, as a plain class."""
