"""Operators that pick rows or elements by id."""
