"""An ordinary Accelerate script that teaches a segmentation network depth. The marked lines are densecl's.

    accelerate launch examples/accelerate_loop.py RUN_FOLDER

It runs on generated images. Run it again with more --epochs to resume.
"""

import argparse
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import densecl  # densecl


def problem() -> tuple[torch.nn.Module, DataLoader, DataLoader]:
    """Stands in for your trained model, the old task's loader and the new one's."""
    torch.manual_seed(0)
    model = smp.PSPNet("tu-test_resnet", encoder_weights=None, classes=3, psp_dropout=0)
    old, new = torch.randn(2, 8, 3, 32, 32)
    return model, DataLoader(TensorDataset(old), 4), DataLoader(TensorDataset(new, 2 + new[:, :1].tanh()), 4)


def main(folder: Path, epochs: int, log_with: str | None = None) -> torch.nn.Module:
    accelerator = Accelerator(log_with=log_with, project_dir=folder)
    accelerator.init_trackers("depth")
    model, old_loader, loader = problem()
    cl = densecl.wrap(model.to(accelerator.device))  # densecl
    cl.consolidate(old_loader)  # densecl
    cl.add_head("depth", 1, kind="regression")  # densecl
    optimizer = torch.optim.AdamW(cl.parameters(), 6e-4)
    prepared, optimizer, loader = accelerator.prepare(cl, optimizer, loader)

    done = max((int(path.name) for path in folder.glob("[0-9]*")), default=0)
    if done:
        accelerator.load_state(folder / str(done))
    for epoch in range(done, epochs):
        for images, depth in loader:
            prepared(images)
            loss = cl.loss(depth)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            accelerator.log({f"densecl/{name}": term.item() for name, term in cl.terms.items()})  # densecl
        accelerator.save_state(folder / str(epoch + 1))
        accelerator.print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    accelerator.end_training()
    return cl


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--log-with", help="an Accelerate tracker, such as tensorboard")
    main(**vars(parser.parse_args()))
