"""A file per op: its checks, plain-JAX definition, kernel call, derivatives and public function."""
