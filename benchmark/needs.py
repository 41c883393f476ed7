"""Which data sets a command would read, so that a grid can say what it lacks before it starts."""

import os
import re
from typing import Any

from sac_dmc_baselines import data_folder

# Each data set, and the suites that read it.
SUITES = {
    "DAVIS": r"moderate|hard|(\w*distracting\w*|background):.*[1-9].*",
    "video_easy": "(color_)?video_easy",
    "video_hard": "(color_)?video_hard",
    "colors": "color_(video_)?(easy|hard)",
}


def uses_overlays(settings: dict[str, Any]) -> bool:
    match settings.get("algo"):
        case "soda" | "vai" | "madi":
            return True
        case "svea":
            return settings["strong_augmentation"] == "overlay"
        case "sada" | "recipe":
            return any("overlay" in kind for kind in settings["strong_augs"])
    return False


def lacking(args: Any) -> list[str]:
    """For the settings of a script or of benchmark.evaluate."""
    settings = vars(args)
    suites = settings.get("suites") or settings.get("eval_suites", ())
    needed = [name for name, pattern in SUITES.items() if any(re.fullmatch(pattern, suite) for suite in suites)]
    if uses_overlays(settings):
        needed.append("places")
    missing = [name for name in needed if not data_folder(str(settings.get("data_dir") or ""), name)]
    textured = any(re.search(r"drawerworld:\w+-(Blanket|Fabric|Metal|Marble|Wood)-", suite) for suite in suites)
    return missing + (["drawerworld"] if textured and not os.environ.get("DRAWERWORLD_TEXTURES") else [])
