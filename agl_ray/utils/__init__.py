"""Import paths that Agent Lightning programs use."""
