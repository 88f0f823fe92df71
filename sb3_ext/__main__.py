"""``sb3-ext`` and ``python -m sb3_ext``."""

import sys


def run() -> None:
    """Exit with the command's status. Even a Ctrl-C during the imports prints no traceback."""
    try:
        from sb3_ext.cli import main

        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    run()
