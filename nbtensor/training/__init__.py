"""The training step that Trainer, Module and the kvstores share."""
