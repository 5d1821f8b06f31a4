"""The typed, immutable graph that every layer shares."""
