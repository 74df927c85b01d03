"""What a run needs of its machines, calculated from the config of its model before anything is loaded."""

ASSUMED_TOKENS = 8192  # of the longest call, unless sampler.max_context says
