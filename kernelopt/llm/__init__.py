"""Reaching a language model: providers, the relay, the budget and the transcript."""
