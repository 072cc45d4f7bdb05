"""Where the time goes: per-call timings and the roofline."""
