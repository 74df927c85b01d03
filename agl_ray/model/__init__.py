"""What sampler and learner both need to know about a Hugging Face model."""
