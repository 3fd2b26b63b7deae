"""The `nbtensor` command."""
