from tests.models.conftest import quick_compiles  # noqa: F401
from tests.stores import bucket, gcs, proxy, root, s3  # noqa: F401
