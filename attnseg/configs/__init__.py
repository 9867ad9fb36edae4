"""In a source tree, imports the recipes from `configs/`. A wheel holds that directory itself."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

__path__ = [str(Path(__file__).parents[2] / "configs")]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
