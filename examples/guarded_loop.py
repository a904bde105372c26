"""A plain loop under the memory guard, which resumes from its checkpoint when it is run again.

trainmon run --restarts 2 -- python examples/guarded_loop.py
"""

from pathlib import Path

import torch

import trainmon

CHECKPOINT, STEPS = Path("guarded.pt"), 300

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters())
step = 0
if CHECKPOINT.exists():
    step, weights, moments = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)


def save() -> None:
    torch.save((step, model.state_dict(), optimizer.state_dict()), CHECKPOINT)


guard = trainmon.MemoryGuard(model, save=save)
with trainmon.init(run="guarded", total_steps=STEPS, config={"batch_size": 64}) as run:
    while step < STEPS:
        inputs = torch.randn(64, 16, device=device)
        loss = 0
        for (x, y), share in guard.split((inputs, inputs.sin().sum(1, keepdim=True))):
            part = torch.nn.functional.mse_loss(model(x), y) * share
            part.backward()
            loss += part.detach()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        run.log({"loss": loss}, step=step, samples=len(inputs))
        guard.step(step)
