"""The CUDA form of what `codegen` describes, and its replay with no wait between the launches."""
