from tests.client.optim.conftest import received  # noqa: F401
