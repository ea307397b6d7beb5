from tests.capture.corpora import everything_is_large, model

__all__ = ["everything_is_large", "model"]
