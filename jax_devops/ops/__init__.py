"""A file per op: its plain-JAX definition, kernel call, derivatives, public function and record."""
