"""Turns the declaration of an op into a JAX primitive. Nothing here names an op."""
