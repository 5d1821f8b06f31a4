"""Bridges to JAX and PyTorch. Neither is imported until its bridge is used."""
