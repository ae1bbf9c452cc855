"""Text from a kernel or a file's name, made safe to show: its control characters could drive a terminal."""


def printable(text: str) -> str:
    """With a space for each control character."""
    return "".join(character if character.isprintable() else " " for character in text)


def spelt_out(text: str) -> str:
    """With its escape sequence for each control character."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
