"""Parsing numbers from text."""
