"""What each agent decides."""
