from tests.delivery.conftest import buffer, forward  # noqa: F401
from tests.http.server import plain_environment, server  # noqa: F401
