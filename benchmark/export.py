"""Writes a run's agent alone: its weights, for `load_agent`, and a `torch.export` program that needs only torch.

python -m benchmark.export --run-dir runs/my-run --out agents/mine --program
"""

import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor, nn

from benchmark import evaluate, scripts
from ppo_procgen_sar import FORMAT, RunError, checksum_of, save_tensors, write_atomically


@dataclass
class Args:
    """Export the agent of a run."""

    run_dir: Path
    """the folder of a run"""
    out: Path
    """a new folder, for checkpoint.pt with weights only, and the run's results.json"""
    program: bool = False
    """also write policy.pt2, which torch.export.load opens"""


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


def export(args: Args) -> None:
    run_dir, out = scripts.run_folder(args.run_dir), args.out.expanduser()
    if not (run_dir / "checkpoint.pt").is_file():
        raise RunError(f"there is no checkpoint in {run_dir}. Give the folder of a run as --run-dir.")
    if out.exists() and any(out.iterdir()):
        raise RunError(f"{out} is taken. Choose another --out.")
    script = scripts.script_of(scripts.open_checkpoint(run_dir), run_dir)
    checkpoint, agent = script.read_checkpoint(run_dir), script.load_agent(run_dir)
    results = evaluate.read_results(run_dir)
    kept = {key: checkpoint[key] for key in ("script", "algo", "env_id", "seed", "global_step", "args", "spaces")}
    if script in scripts.COPIES:
        kept |= {"source": str(script.SOURCE), "source_checksum": checkpoint["source_checksum"]}
    kept |= {"format": FORMAT, "weights": checksum_of(agent), "state": {"agent": agent.state_dict()}}
    program = as_program(script.load_agent(run_dir), checkpoint["spaces"][0]) if args.program else None
    out.mkdir(parents=True, exist_ok=True)
    save_tensors(out / "checkpoint.pt", kept)
    if results and evaluate.describes(results, checkpoint):
        write_atomically(out / "results.json", (run_dir / "results.json").read_bytes())
    if program:
        write_atomically(out / "policy.pt2", program)
    for path in sorted(out.iterdir()):
        print(f"Wrote {path}, {path.stat().st_size / 1e6:.1f} MB")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        export(tyro.cli(Args, args=argv))
    except scripts.run_errors() as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
