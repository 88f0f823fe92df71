"""What a loaded model holds in place of a part that could not be restored."""

from typing import NoReturn

from sb3_ext.core.errors import InputError


class Placeholder:
    """Stands for a part that a model can act without. Using it raises an error with ``message``, which says why."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        # Copying and pickling probe for private names, and expect an AttributeError.
        error = AttributeError if name.startswith("_") else InputError
        raise error(vars(self).get("_message"))
