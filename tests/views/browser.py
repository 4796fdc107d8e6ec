"""Opens a page in headless Chromium, which may reach nothing."""

import os
import shutil
import subprocess


def dom_of(page, tmp_path):
    """The document, once its scripts have run."""
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    assert browser, "Install Chromium."
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --virtual-time-budget=10000" + (" --no-sandbox" if os.geteuid() == 0 else "")
    arguments = [*flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    arguments += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "report.html").as_uri()]
    return subprocess.run([browser, *arguments], capture_output=True, text=True, check=True).stdout
