"""A Trainer's checkpoints: folders to which later saves add only the rows that changed."""
