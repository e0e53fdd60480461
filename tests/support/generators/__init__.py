"""One module a family, each with `command(rng)` and perhaps UNORDERED and CONFIG."""
