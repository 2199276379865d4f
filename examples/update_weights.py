"""A trainer that updates an inference process's weights on the same GPU.

pinhold run --device examples/update_weights.py
"""

from multiprocessing.connection import Connection

import torch
from torch import nn

WIDTH = 2048


def new_model() -> nn.Module:
    layers = [layer for _ in range(8) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    return nn.Sequential(*layers).cuda()


def engine(trainer: Connection) -> None:
    """Copies the weights, so that the trainer can go on changing the ones that it sent."""
    model = new_model().requires_grad_(False)
    while (request := trainer.recv()) is not None:
        weights, prompt = request
        model.load_state_dict(weights)
        answer = model(prompt).tolist()
        # This lets the trainer reuse the memory of whatever it has dropped.
        del request, weights, prompt
        trainer.send(answer)


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=engine, args=(theirs,), daemon=True)
    process.start()
    theirs.close()

    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(1, 31):
        batch = torch.randn(256, WIDTH, device="cuda")
        loss = nn.functional.mse_loss(model(batch), batch.relu())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            prompt = torch.randn(WIDTH, device="cuda")
            ours.send((model.state_dict(), prompt))
            torch.testing.assert_close(torch.tensor(ours.recv()), model(prompt).cpu())
            print(f"step {step}: the loss is {loss.item():.4f}, and the engine agrees")
    ours.send(None)
    process.join()


if __name__ == "__main__":
    main()
