"""The worker process: the only place where models and candidates run."""
