"""Devices, their memory, and the simulator that stands in for one."""
