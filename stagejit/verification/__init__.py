"""The parts of `sj.verify`."""
