from tests.ops.conftest import seeded  # noqa: F401
