"""Finding out from its bytecode what a function can read, without running it."""
