"""What a function reads besides its arguments: finding it, and guarding it."""
