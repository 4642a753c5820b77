"""Puts a user's whole function on our ops. Nothing below this layer imports it."""
