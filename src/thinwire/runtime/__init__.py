"""One process's part in a job, on any engine: its rows, its backend, its problem and its checkpoints."""
