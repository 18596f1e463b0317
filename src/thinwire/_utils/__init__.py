"""Small shared tools: errors, users' text, files and URLs, large arrays, compiled kernels and threads, signals."""
