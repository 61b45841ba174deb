from tests.client.conftest import _no_error_is_logged  # noqa: F401
