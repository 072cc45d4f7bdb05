from tests.exporting.conftest import in_this_process

__all__ = ["in_this_process"]
