"""The search policy, as pure data: no torch and no I/O."""
