"""The built-in rules, which propose edits with no LLM."""
