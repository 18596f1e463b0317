"""Small shared tools: errors, users' text, atomic files, compiled kernels and threads, signals."""
