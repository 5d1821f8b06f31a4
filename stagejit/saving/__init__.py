"""Saves traces to a file, and loads them as a function."""
