"""The `kernelopt` command's entry point."""

import sys

from kernelopt.errors import InputError, search_dependencies


def main() -> None:
    try:
        with search_dependencies():
            from kernelopt.cli import main as command
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
    command.main()


if __name__ == "__main__":
    main()
