"""What a run needs of its machines, calculated from the config of its model before anything is loaded."""
