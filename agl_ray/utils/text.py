"""Text that is safe to print."""


def printable(text: str) -> str:
    """Errors may quote a model or a task. Their control characters must not drive the terminal."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
