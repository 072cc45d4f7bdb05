"""The worker processes that run models and candidates: starting them, their leases on a device, and their protocol."""
