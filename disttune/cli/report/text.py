"""Text for the page."""

from disttune.cache.text import counted, one_line

_LONGEST = 2000


def visible(text: str) -> str:
    """Spells out what can't be seen or would reorder its neighbours, and says what it cuts. Escapes no markup."""
    if len(text) > _LONGEST:
        half = _LONGEST // 2
        text = f"{text[:half]} [… {counted(len(text) - _LONGEST, 'character')} left out …] {text[-half:]}"
    return one_line(text)


def elapsed(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
