"""Lowers a stage to loops and matrix products over buffers, for any back end."""
