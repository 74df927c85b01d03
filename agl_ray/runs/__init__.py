"""The run folder, and all that reads or writes it: checkpoints, history, scores, findings and the console."""
