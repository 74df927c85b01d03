"""A reader for each kind of task file. `kinds` chooses among them."""
