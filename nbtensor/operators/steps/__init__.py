"""The seldom used optimizer steps, and the operators that serve them. They are imported on first use."""
