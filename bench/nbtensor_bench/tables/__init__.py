"""Measures of embedding tables that need no peer: nbtensor against itself, and what it takes in memory and on disk."""
