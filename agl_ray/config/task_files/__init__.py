"""Our own parsers of task files. `config.tasks` chooses among them and Hugging Face's `datasets`."""
