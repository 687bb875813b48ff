"""What the reader is told about the parts of a case that cannot be shown."""

from collections.abc import Callable
from typing import TypeVar

from monai_uq.base.errors import InputError

Part = TypeVar("Part")


class Notices(list[str]):
    """Messages about one case, each once and in the order in which they arose."""

    def add(self, text: str) -> None:
        if text and text not in self:
            self.append(text)

    def attempt(self, read: Callable[..., Part], *arguments: object) -> Part | None:
        """Return what ``read`` gives for the arguments. If their file is bad, note why and return None."""
        try:
            return read(*arguments)
        except InputError as error:
            self.add(str(error))
            return None
