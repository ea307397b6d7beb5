"""Writing a report's folder: its page, tables and figures."""

from typing import TYPE_CHECKING

from tailrace.jobs.report.page import Picture
from tailrace.store.io.files import LocalFiles, open_files, write_whole
from tailrace.store.io.location import Location

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def publish_figure(
    figure: "Figure", name: str, title: str, caption: str, contents: dict[str, bytes]
) -> Picture:
    """The figure for the page. Its PNG and PDF are added to `contents`, under figures/."""
    from tailrace.jobs.core.figures import render

    picture = Picture(render(figure, "svg"), title, caption)
    figure.set_layout_engine(None)  # laying it out again would take as long as drawing it
    contents |= {f"figures/{name}.{kind}": render(figure, kind) for kind in ("png", "pdf")}
    return picture


def replace_files(out: Location, contents: dict[str, bytes]) -> str:
    """Write each file whole, in this order, unless it is there already. Returns the folder."""
    files = open_files(out)
    for key, content in contents.items():
        if files.exists(key):
            with files.open(key) as file:
                if file.read() == content:
                    continue
            if isinstance(files, LocalFiles):  # a full disk must not lose the old predictions
                write_whole(f"{files.path}/{key}", content)
                continue
            files.remove(key)
        files.publish({key: [content]})
    return files.path
