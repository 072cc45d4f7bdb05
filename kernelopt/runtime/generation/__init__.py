"""Text generation round a delivered decode step. Only this package needs transformers."""
