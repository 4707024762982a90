"""Run examples/finetune_hf.py on lockstep and on stock DDP, and set their losses side by side.

`python benchmarks/finetune_losses.py --model NAME --data FILE`, and other flags of the example.
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_hf.py"
AS_STOCK = "--as-stock"


def run_with_the_stock_trainer() -> None:
    import transformers

    import lockstep.integrations.transformers as adapter

    adapter.Trainer = transformers.Trainer
    sys.argv.remove(AS_STOCK)
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def losses(*program: object) -> dict[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lockstep", "run", "-n", "2", *program, *sys.argv[1:]]
        subprocess.run([*map(str, command), "--output", folder], check=True, stdout=sys.stderr)
        states = Path(folder).glob("checkpoint-*/trainer_state.json")
        logs = (json.loads(state.read_text())["log_history"] for state in states)
        return {line["step"]: line["loss"] for line in max(logs, key=len) if "loss" in line}


def main() -> None:
    ours, stock = losses(EXAMPLE), losses(__file__, AS_STOCK)
    print(f"{'step':>5} {'lockstep':>10} {'stock DDP':>10} {'difference':>11}")
    for step, loss in ours.items():
        print(f"{step:>5} {loss:>10.6f} {stock[step]:>10.6f} {loss - stock[step]:>11.1e}")


if __name__ == "__main__":
    run_with_the_stock_trainer() if AS_STOCK in sys.argv else main()
