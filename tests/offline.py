"""Switches that keep Ray, JAX, boto and Google's clients from contacting other hosts."""

import os

ORIGINAL = dict(os.environ)
"""The environment from before `apply`."""
SWITCHES = {
    "JAX_PLATFORMS": "cpu",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback only, on Linux too.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "TPU_SKIP_MDS_QUERY": "1",
    "EPATH_USE_TF": "0",
}


def apply(*, accelerator=False):
    """Call before importing any of them. With `accelerator`, JAX may still use a GPU or TPU."""
    # On a TPU VM, libtpu learns the chips' layout from the machine's own metadata server.
    left_alone = ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY") if accelerator else ()
    os.environ.update({name: value for name, value in SWITCHES.items() if name not in left_alone})
