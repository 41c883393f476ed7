"""Counts what would limit training on a GPU, without one: launches, waits for the device, and bytes copied.

    python -m benchmark.traffic --only sar_ppo svea

It trains on torch's `meta` device, which like a GPU is not the host but computes nothing. An operation there
stands for one kernel launch. Libraries launch a few more, and the compiler fuses those inside a graph into fewer.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import tyro
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .trial import ALGORITHMS, Trial, is_ppo, require_known, without_simulator

COUNTS = ("graphs", "operations in graphs", "other operations", "waits", "kB up", "kB down")
aten = torch.ops.aten


@dataclass
class Args:
    """Count each algorithm's traffic between host and GPU, at the papers' sizes."""

    only: tuple[str, ...] = ()
    """the algorithms; by default all"""


class Counting(TorchDispatchMode):
    """Counts operations on the meta device. What the host reads from it is zero, or true."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self.in_graph = Counter[str](), False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["waits"] += 1
            return args[0].dtype == torch.bool or 0.0
        if function is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.counts.update({"waits": 1, "kB down": args[0].nbytes / 1e3})
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        result = function(*args, **kwargs)
        if not any(torch.is_tensor(x) and x.is_meta for x in tree_leaves((args, result))):
            return result
        source = args[1] if function is aten.copy_.default else args[0] if function is aten._to_copy.default else None
        if source is not None and source.is_cpu and source.ndim:
            blocking = not (kwargs.get("non_blocking") or any(args[2:]))
            self.counts.update({"waits": blocking, "kB up": source.nbytes / 1e3})
        elif not (function.is_view or "empty" in function.__name__ or function is aten._unsafe_view.default):
            self.counts["operations in graphs" if self.in_graph else "other operations"] += 1
        return result

    def as_one_graph(self, function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        def replay(*inputs: Any) -> Any:
            self.counts["graphs"], self.in_graph = self.counts["graphs"] + 1, True
            result, self.in_graph = function(*inputs), False
            return result

        return replay


@contextlib.contextmanager
def on_meta(script: Any, counting: Counting) -> Iterator[None]:
    device: Any = {
        "device_and_dtype": lambda _: (torch.device("meta"), torch.float32),
        "as_one_graph": counting.as_one_graph,
    }
    with (
        mock.patch.multiple(script, **device),
        mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()),
        mock.patch("torch.__future__._swap_module_params_on_conversion", True),  # they move in place, as to CUDA
        mock.patch.object(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused"),
        mock.patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["meta"]),
        without_simulator(script),
        counting,
    ):
        yield


def traffic(name: str, *more_flags: str) -> dict[str, float]:
    """The counts for one step of all environments, with its share of the updates."""
    (script, flags), counting = ALGORITHMS[name], Counting()
    flags = [*flags, "--compile", *([] if is_ppo(script) else ["--buffer-size", "200"]), *more_flags]
    with on_meta(script, counting), contextlib.closing(Trial(script, script.parse_args(flags))) as trial:
        if not is_ppo(script):
            trial.learner.updates = 0  # past VAI's first two stages
        trial.learner.begun |= {"losses", "soda_losses"}  # past the first update, which is eager
        trial.round(2)  # Adam makes its state
        counting.counts.clear()
        trial.round(2)
    return {key: counting.counts[key] / (trial.args.num_steps if is_ppo(script) else 2) for key in COUNTS}


def main(argv: Sequence[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv)
    require_known(args.only, list(ALGORITHMS))
    print("For one step of SAC, or one of PPO's 64 environments together, with its share of the updates.\n")
    rows = [(name, *traffic(name).values()) for name in args.only or ALGORITHMS]
    print(tabulate(rows, ("", *COUNTS), "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
