"""Derives each stage from the one before, and decides what it saves."""
