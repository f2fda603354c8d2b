from ..recurrence.layout import MAX_KEY_SIZE

__all__ = ["MAX_KEY_SIZE"]
