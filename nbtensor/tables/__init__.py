"""Embedding tables: maps from ids to slots, and rows in other formats than a plain array."""
