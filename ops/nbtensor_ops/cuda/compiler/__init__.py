"""From a kernel's Python source to machine code for a GPU."""
