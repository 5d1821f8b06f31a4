"""Function transforms over nested arguments."""
