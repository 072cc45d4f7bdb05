"""The Ray actors, which are thin wrappers round the library, and the messages that they exchange."""

# A local Ray runs with another HOME and OMP_NUM_THREADS. The user's own are kept under this prefix.
USERS_OWN = "KERNELOPT_USERS_"
