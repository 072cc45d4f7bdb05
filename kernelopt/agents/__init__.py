"""The five agents, one to a file, and their prompts."""
