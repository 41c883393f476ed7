"""What a stored run did about the settings that came after it. Each script has the rules, and this reads them."""

import dataclasses
import importlib
import json
from typing import Any

from .common import FORMAT, SCRIPTS

FORMATS = tuple(range(1, FORMAT + 1))


def rules_of(script: str) -> Any:
    """The script itself or, for a policy from another library, the baselines' script that tested it."""
    tester = "ppo_procgen_baselines" if script.startswith("ppo_") else "sac_dmc_baselines"
    return importlib.import_module(script if script in SCRIPTS else tester)


def format_1_defaults(script: str, args: dict[str, Any]) -> dict[str, Any]:
    """Every setting, as a run had it that does not store it."""
    rules = rules_of(script)
    defaults = json.loads(json.dumps(dataclasses.asdict(rules.Args())))
    return defaults | rules.UNSAID | rules.format_1_settings(defaults | args)


def former_defaults(script: str, args: dict[str, Any]) -> dict[str, Any]:
    """The defaults that have changed since a run began, as they then were."""
    settings = format_1_defaults(script, args) | args
    former = rules_of(script).format_1_settings(settings)
    if former.get("revision") == settings.get("revision") == 1 and settings["algo"] == "vai":
        former["buffer_size"] = 500_000
    if settings["image_layout"] == "legacy":  # so it is older than all of UNSAID
        former |= rules_of(script).UNSAID
        if script == "sac_dmc_ear":
            former["inverse_coef"] = 0.0
    return former
