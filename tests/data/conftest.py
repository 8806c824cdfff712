from tests.support.program_fixtures import *  # noqa: F403
