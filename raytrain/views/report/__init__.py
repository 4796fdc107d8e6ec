"""HTML pages about one run or several, with their charting library inside, to work offline."""

from raytrain.errors import ConfigError
from raytrain.records.history import locate, open_run
from raytrain.run.comparison import find_runs
from raytrain.storage.location import Location
from raytrain.views.report.comparison_page import comparison_page
from raytrain.views.report.run_page import run_page


def render_report(*paths: str | Location) -> str:
    """The page about a run, or one that compares several. A folder stands for the runs under it."""
    runs: dict[Location, None] = {}
    for path in map(locate, paths):
        found = find_runs(path) if path.list() else []
        if not found and path.list():
            raise ConfigError(f"{path} is not a run folder, and there is none under it.")
        runs |= dict.fromkeys(found or [open_run(path)])
    return run_page(open_run(*runs)) if len(runs) == 1 else comparison_page(list(runs))
