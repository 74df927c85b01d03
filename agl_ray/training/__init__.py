"""Training weights: the loop, its sources of batches, the sampler, the learner and the backends that run them."""
