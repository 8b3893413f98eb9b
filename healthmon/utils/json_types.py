"""The type alias for a JSON object."""

from typing import Any

Json = dict[str, Any]
