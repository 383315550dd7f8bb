"""The machine that a process runs on: its cores, memory, variables and paths."""
