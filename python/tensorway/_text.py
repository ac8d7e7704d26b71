"""Text from users and peers, made safe to print."""


def plain(text: str) -> str:
    """Escapes whatever could start a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
