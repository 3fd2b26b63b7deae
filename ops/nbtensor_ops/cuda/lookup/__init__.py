"""Checking, grouping and following ids."""
