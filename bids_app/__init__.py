"""connectomap: from MRI in BIDS to connectomes, trained models and reports.

The public names are imported on first use, so importing the package loads no numerical library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bids_app.cli import run
    from bids_app.errors import ConnectomapError
    from bids_app.io.saved_models import load_model
    from bids_app.models.bebop.estimator import BEBOP
    from bids_app.models.dsbgm.estimator import DSBGM
    from bids_app.models.references import TangentRidge
    from bids_app.models.scans import Run, Scan
    from bids_app.results import load_results
    from bids_app.settings import GroupSettings, ParticipantSettings

__version__ = "0.4.0"

_PUBLIC_MODULES = {
    "run": "cli",
    "ParticipantSettings": "settings",
    "GroupSettings": "settings",
    "load_results": "results",
    "load_model": "io.saved_models",
    "DSBGM": "models.dsbgm.estimator",
    "BEBOP": "models.bebop.estimator",
    "TangentRidge": "models.references",
    "Scan": "models.scans",
    "Run": "models.scans",
    "ConnectomapError": "errors",
}
__all__ = [
    "BEBOP",
    "DSBGM",
    "ConnectomapError",
    "GroupSettings",
    "ParticipantSettings",
    "Run",
    "Scan",
    "TangentRidge",
    "load_model",
    "load_results",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
