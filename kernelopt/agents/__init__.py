"""The five agents, one to a file, their prompts, and what goes into those."""
