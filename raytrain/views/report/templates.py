"""Fills a page's template, and puts its style and scripts inside it."""

import time
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from raytrain import __version__
from raytrain.records import formatting
from raytrain.records.encoding import plain


def render(page: str, data: dict[str, Any], **values: Any) -> str:
    """`PAGE.html` gets `data` and the `values`, and `PAGE.js` gets `data`."""
    files = resources.files(__package__)
    loader = jinja2.FunctionLoader(lambda name: (files / name).read_text("utf-8"))
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # And keys unsorted.
    own_scripts = [(files / name).read_text("utf-8") for name in ("plots.js", f"{page}.js")]
    return environment.get_template(f"{page}.html").render(
        data=plain(data),
        formatting=formatting,
        date=lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
        version=__version__,
        style=(files / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *own_scripts],
        **values,
    )
