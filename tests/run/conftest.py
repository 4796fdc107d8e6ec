from tests.outages import disk, launch_policy, pool, short_waits  # noqa: F401
