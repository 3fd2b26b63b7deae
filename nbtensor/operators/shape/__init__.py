"""Operators that make, rearrange, cut and join arrays without computing on their values."""
