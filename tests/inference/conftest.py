from tests.export.conftest import launch

__all__ = ["launch"]
