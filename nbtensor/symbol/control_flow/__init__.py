"""Loops, branches and masks in symbols."""
