"""What every feature shares: the files, the runs, the settings and the workers."""

from dataclasses import dataclass, field
from pathlib import Path

from jaxscope.model.store import find_root
from jaxscope.server.lsp.documents import Documents
from jaxscope.server.lsp.settings import ClientSettings
from jaxscope.server.runs.overlay import Overlay
from jaxscope.server.tracing.pool import WorkerPool
from jaxscope.server.tracing.targets import Target
from jaxscope.source.functions import Function, Module, read_module


@dataclass
class State:
    overlay: Overlay
    settings: ClientSettings = field(default_factory=ClientSettings)
    tracer: WorkerPool | None = None
    """None in a workspace that is not trusted."""
    has_views: bool = False
    """Whether the client has the commands that open the linked views."""

    @property
    def documents(self) -> Documents:
        return self.overlay.documents

    def target(self, path: Path, module: Module, function: Function) -> Target:
        texts, runs = self.documents.texts(), self.overlay.runs.newest_first
        return Target(path, module, function, self.root_of(path), runs, texts, self.settings.limits)

    def module(self, path: Path) -> Module | None:
        """None if the file is missing or does not parse."""
        try:
            return read_module(path, self.documents.texts())
        except (OSError, SyntaxError):
            return None

    def root_of(self, path: Path) -> Path:
        """The project's root or, where nothing marks one, the workspace folder."""
        root = find_root(path.parent)
        is_marked = any((root / marker).exists() for marker in ("pyproject.toml", ".git"))
        folders = (folder.resolve() for folder in self.documents.folders)
        return root if is_marked else next((f for f in folders if f in path.parents), root)
