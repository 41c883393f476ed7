"""Writes a run's agent alone: its weights, for `load_agent`, and a `torch.export` program that needs only torch.

python -m benchmark.export --run-dir runs/my-run --out agents/mine --program
"""

import copy
import io
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor, nn

from . import evaluate, scripts
from .common import FORMAT, RunError, checksum_of, exit_on_error, save_tensors, write_atomically, write_results


@dataclass
class Args:
    """Export the agent of a run."""

    run_dir: Path
    """the folder of a run"""
    out: Path
    """a new folder, for checkpoint.pt with weights only, and the run's results.json"""
    program: bool = False
    """also write policy.pt2, which torch.export.load opens"""
    for_warm_start: bool = False
    """also keep a PPO run's other networks, such as SAR's generator, and the scale of its rewards"""


class Program(nn.Module):
    """A batch of uint8 observations in; out come SAC's mean actions, or PPO's log-probabilities."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent = scripts.acting_part(agent)

    def forward(self, frames: Tensor) -> Tensor:
        agent = self.agent
        if hasattr(agent, "decide"):
            return agent.decide(agent.encode(frames.permute(0, 3, 1, 2)))[0]
        return agent.actor(agent.encoder(agent.see(frames))).mean.tanh()


def as_program(agent: Any, obs_shape: Sequence[int]) -> memoryview:
    """Refuses an agent whose `act` does something else, as that of an edited copy may."""
    frames = torch.randint(256, (3, *obs_shape), dtype=torch.uint8)
    module = Program(agent.requires_grad_(False).to(memory_format=torch.contiguous_format)).eval()
    program = torch.export.export(module, (frames,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.manual_seed(0)
    acted, output = torch.as_tensor(agent.act(frames.numpy())), program.module()(frames)
    if hasattr(agent, "decide"):
        torch.manual_seed(0)
        output = sys.modules[type(agent).__module__].sample(output)
    if not torch.allclose(acted, output, atol=1e-4):
        raise RunError("this agent's `act` differs from `Program.forward` in benchmark/export.py. Edit that to match.")
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getbuffer()


def training_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """All that a PPO run has learned. Adam's moments, which are twice as large, are left out."""
    if not checkpoint["script"].startswith("ppo_"):
        raise RunError("only PPO has a warm start. Leave out --for-warm-start.")
    if "learner" not in checkpoint["state"]:
        raise RunError("this folder has only the agent's weights. --for-warm-start needs the run's own folder.")
    return {part: checkpoint["state"][part] for part in ("learner", "normalizer")}


def export(args: Args) -> None:
    run_dir, out = scripts.run_folder(args.run_dir), args.out.expanduser()
    scripts.open_checkpoint(run_dir)
    if out.exists() and any(out.iterdir()):
        raise RunError(f"{out} is taken. Choose another --out.")
    with tempfile.TemporaryDirectory() as folder:  # a run that is training replaces its checkpoint at any time
        Path(folder, "checkpoint.pt").write_bytes((run_dir / "checkpoint.pt").read_bytes())
        script = scripts.script_of(scripts.open_checkpoint(Path(folder)), run_dir)
        checkpoint, agent = script.read_checkpoint(folder), script.load_agent(folder)
    results = evaluate.read_results(run_dir)
    kept = {key: checkpoint[key] for key in ("script", "algo", "env_id", "seed", "global_step", "args", "spaces")}
    kept["code"] = scripts.code_of(checkpoint)
    if script in scripts.COPIES or kept["code"][-1] != "stock":
        source = script.SOURCE if script in scripts.COPIES else checkpoint.get("source", script.SOURCE.name)
        kept |= {"source": str(source), "source_checksum": checkpoint.get("source_checksum", 0)}
    state = training_state(checkpoint) if args.for_warm_start else {"agent": agent.state_dict()}
    kept |= {"format": FORMAT, "weights": checksum_of(agent), "state": state}
    if args.program and scripts.other_code(script, checkpoint):
        raise RunError(f"a program must come from the code that trained {run_dir}. Put that in the current folder.")
    program = as_program(copy.deepcopy(agent), checkpoint["spaces"][0]) if args.program else None
    out.mkdir(parents=True, exist_ok=True)
    save_tensors(out / "checkpoint.pt", kept)
    if results and evaluate.describes(results, checkpoint):
        write_results(out, results)
    if program:
        write_atomically(out / "policy.pt2", program)
    for path in sorted(out.iterdir()):
        print(f"Wrote {path}, {path.stat().st_size / 1e6:.1f} MB")


def main(argv: Sequence[str] | None = None) -> None:
    with exit_on_error():
        export(tyro.cli(Args, args=argv))


if __name__ == "__main__":
    main()
