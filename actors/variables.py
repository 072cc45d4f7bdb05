"""Passing the user's environment variables to the workers of a device."""

from collections.abc import Mapping

# These describe a machine, so on a joined cluster each node keeps its own.
_OF_A_NODE = (
    *("PATH", "HOME", "USER", "LOGNAME", "HOSTNAME", "PWD", "OLDPWD", "SHELL", "TMPDIR", "VIRTUAL_ENV"),
    *("CC", "CXX", "CPATH", "LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
    *("NVIDIA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
_PREFIXES_OF_A_NODE = ("LD_", "PYTHON", "CONDA_", "XDG_", "RAY_", "SLURM", "KUBERNETES_")


def on_node(users: Mapping[str, str], actors: Mapping[str, str], joined: bool) -> dict[str, str]:
    """The variables for an actor's workers. Ray has told that actor which GPU is its own.

    `joined` says that someone else started Ray, perhaps on other machines.
    """
    if not joined:
        return {**users, **{name: value for name, value in actors.items() if name == "CUDA_VISIBLE_DEVICES"}}
    portable = (name for name in users if name not in _OF_A_NODE and not name.startswith(_PREFIXES_OF_A_NODE))
    return {**actors, **{name: users[name] for name in portable}}
