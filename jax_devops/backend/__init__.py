"""The back ends, and the choice among them."""
