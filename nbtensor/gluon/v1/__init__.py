"""What blocks keep of MXNet 1.x: prefixed names, and running on symbols."""
