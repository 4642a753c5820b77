"""AMD's own JAX plugin, over the emulator of tests/amd. See docs/emulator.md."""
