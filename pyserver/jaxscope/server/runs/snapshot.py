"""All the runs at one moment: which gives each file its hints, and which findings stand."""

import collections
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxscope.model.findings import Finding
from jaxscope.server.runs.clearing import clears
from jaxscope.server.runs.stored_run import StoredRun


@dataclass(frozen=True)
class Runs:
    """A snapshot, which a poll replaces whole."""

    newest_first: tuple[StoredRun, ...] = ()
    chosen: StoredRun | None = None
    """One that the user wants to see in place of newer ones."""
    profiles: tuple[StoredRun, ...] = ()
    """The latest of each project, newest first. They check nothing, and so clear nothing."""

    def profile_of(self, path: Path) -> StoredRun | None:
        return next((stored for stored in self.profiles if path in stored.files), None)

    def find(self, key: str | None) -> StoredRun | None:
        return next((stored for stored in self.newest_first if stored.key == key), None)

    @cached_property
    def current(self) -> dict[Path, StoredRun]:
        """For each file, the newest run that speaks for it, and so gives its hints.

        One that broke off before it computed anything there gives way to an earlier one, and so
        does a comparison that found no difference there.
        """
        runs = [*filter(None, [self.chosen]), *self.newest_first]
        current: dict[Path, StoredRun] = {}
        for stored in runs:
            is_under_way = stored is runs[0] and stored.run.status == "running" and stored.run.jax
            is_complete = stored.run.is_complete and not stored.run.comparison
            is_whole = stored is self.chosen or is_complete or is_under_way
            for file in stored.run.sources if is_whole else {f for f, _, _ in stored.executed}:
                current.setdefault(stored.paths[file], stored)
        for stored in runs:
            for file in stored.run.sources:
                current.setdefault(stored.paths[file], stored)
        return current

    @cached_property
    def findings(self) -> dict[Path, list[tuple[StoredRun, Finding]]]:
        """For each file, those that no later run has cleared, or else the chosen run's."""
        chosen, standing = self.chosen, collections.defaultdict(list)
        for age, stored in enumerate(self.newest_first):
            for finding in stored.run.findings:
                path, later = stored.paths[finding.span.file], self.newest_first[:age]
                if chosen and path in chosen.files:
                    is_shown = stored is chosen
                else:
                    is_shown = not any(clears(run, stored, finding) for run in later)
                if is_shown:
                    standing[path].append((stored, finding))
        return dict(standing)
