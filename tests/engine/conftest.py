from tests.optim.fixtures import *  # noqa: F403
