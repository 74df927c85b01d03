"""Where training batches come from: tasks, a swarm's clients, or demonstrations."""
