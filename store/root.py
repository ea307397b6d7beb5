"""What all segments of a store share: its folder, its provenance and its sites."""

import operator
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Self

from tailrace.store.errors import StoreError
from tailrace.store.io.files import open_files
from tailrace.store.io.location import Location
from tailrace.store.log import Log
from tailrace.store.schema import Axes, SegmentHeader, SiteKey
from tailrace.store.zarr.array import GROUP

_DEEPEST = 128  # the last layer that is looked for on a web server, if the depth is not recorded
_SITE_NAME = re.compile(r"(?!(head|resid|zarr\.json|\d+)$)\w[\w.]{0,149}", re.ASCII)
_HEAD_HOOK = re.compile(r".*\.hook_[qkvz]")


class Root:
    """A store's folder. A site is in the store if the first segment has a folder for it."""

    def __init__(self, path: Location) -> None:
        self.files = open_files(path)
        self.path = self.files.path
        self.header = SegmentHeader.read(self.files)
        if number := self.header.layout.number:
            whole = self.path.rsplit("/", 2)[0]
            raise StoreError(f"{self.path} is only segment {number} of a store. Open {whole}.")

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.path,)  # so a worker that cannot see the path says so at once

    @property
    def layers(self) -> list[int]:
        depth = self.header.provenance.get("depth", _DEEPEST)
        expected = (f"{layer}/zarr.json" for layer in range(depth + 1))
        names = self.files.names(f"{GROUP}/resid", expected)
        return sorted(int(name) for name in names if name.isdecimal())

    @property
    def sites(self) -> list[SiteKey]:
        """The layers, and then the other sites in the order in which they were added."""
        self._forget_shapes()  # another process may have added some
        expected = (f"{name}/zarr.json" for name in self._axes)
        present = set(self.files.names(GROUP, expected)) if self._axes else set()
        return [*self.layers, *(name for name in self._axes if name in present)]

    def axes(self, site: SiteKey) -> Axes | None:
        """The name and the size of each axis of a site's row, or None if it was never added."""
        if isinstance(site, Integral):
            return {"d_model": self.header.layout.d_model}
        if site not in self._axes:
            self._forget_shapes()
        return self._axes.get(str(site))

    def record_shapes(self, shapes: Mapping[SiteKey, Sequence[int]]) -> None:
        """Fix each site's shape for good. A site that has another is refused."""
        asked = {site: [operator.index(size) for size in shape] for site, shape in shapes.items()}
        for site, shape in asked.items():
            _check_site(site, shape)
        while True:  # until no other process has taken the entry's number
            known = {
                site: self.axes(site)
                for site in asked
                if not isinstance(site, str) or site in self._axes
            }
            for site, axes in known.items():
                if axes is not None and list(axes.values()) != asked[site]:
                    raise StoreError(
                        f"a row of {site} is {list(axes.values())} in {self.path}, "
                        f"not {asked[site]}."
                    )
            if not (new := {str(site): asked[site] for site in asked if site not in known}):
                return
            self.shape_log.append(new)
            vars(self).pop("_axes", None)

    @cached_property
    def shape_log(self) -> Log:
        """Each entry gives the row shapes of some sites that are not layers."""
        return Log(self.files, "sites", self.header.layout.checksum)

    @cached_property
    def _axes(self) -> dict[str, Axes]:
        """xarray needs axes of one name to be of one size, so a later size gets its own name."""
        d_model = self.header.layout.d_model
        sizes, found = {"d_model": d_model}, {}
        for entry in self.shape_log.entries:
            for site, shape in entry.items():
                found[site] = {
                    name if sizes.setdefault(name, size) == size else f"{name}_{size}": size
                    for name, size in zip(_axis_names(site, shape, d_model), shape, strict=True)
                }
        return found

    def _forget_shapes(self) -> None:
        for name in ("shape_log", "_axes"):
            vars(self).pop(name, None)


def _check_site(site: SiteKey, shape: list[int]) -> None:
    if isinstance(site, str) and not _SITE_NAME.fullmatch(site):
        raise StoreError(f"a store cannot hold a site called {site!r}.")
    if not isinstance(site, str) and operator.index(site) < 0:
        raise StoreError(f"layers are numbered from 0, so {site} cannot be stored.")
    if min(shape, default=1) < 1:
        raise StoreError(f"a row of {site} is {shape}, so there is nothing to store.")


def _axis_names(site: str, shape: list[int], d_model: int) -> list[str]:
    """TransformerLens's names, for the sites that it has."""
    if len(shape) == 2 and _HEAD_HOOK.fullmatch(site):
        return ["head_index", "d_head"]
    if len(shape) == 1 and site.endswith(".hook_post"):
        return ["d_mlp"]
    return ["d_model"] if shape == [d_model] else [f"axis_{i + 1}" for i in range(len(shape))]
