"""Pure functions that read what an attempt recorded: its spans, its rewards and how it ended."""
