"""Replays stages as closures on the tape, and caches them by signature."""
