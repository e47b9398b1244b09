import pytest


@pytest.fixture(autouse=True)
def fp16_on_any_cpu(monkeypatch):
    """torch can compute in fp16 anywhere, slowly, which is enough to test loss scaling."""
    from deepspeed.accelerator import get_accelerator

    monkeypatch.setattr(type(get_accelerator()), "is_fp16_supported", lambda _: True)
