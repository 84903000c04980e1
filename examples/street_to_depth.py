"""Teach a street-scene segmentation network indoor depth, by fine-tuning and with densecl's defaults.

python examples/street_to_depth.py DATA [--arch pspnet]

DATA holds camvid/{train,val}/{images,masks} and nyuv2/{train,val}/{images,depth}.
"""

import argparse
import copy
import sys
from pathlib import Path

import segmentation_models_pytorch as smp
import torch
from torch.utils.data import DataLoader

import densecl
from densecl_adapters import FCN8s
from densecl_benchmarks.folders import read_depth, read_masks
from densecl_benchmarks.training import score, train

CLASSES, VOID, SIZE = 11, 11, (96, 128)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--arch", default="deeplabv3plus", help="fcn8s, or any smp decoder")
    parser.add_argument("--encoder", default="tu-resnet18", help="tu- and the name of a timm model")
    parser.add_argument("--optimizers", nargs="+", choices=["adam", "sgd"], default=["adam", "sgd"])
    parser.add_argument("--steps", type=int, nargs=2, default=[500, 250], metavar=("STREET", "DEPTH"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    street, street_val = (read_masks(options.data / "camvid" / split, SIZE, VOID) for split in ("train", "val"))
    indoor, indoor_val = (read_depth(options.data / "nyuv2" / split, SIZE) for split in ("train", "val"))

    # The old task. Usually you have this model already.
    torch.manual_seed(options.seed)
    if options.arch == "fcn8s":  # VGG has no BatchNorm, and diverges at a ResNet's learning rates
        model, head, pace = FCN8s(CLASSES), "head", 0.1
    else:
        model = smp.create_model(options.arch, options.encoder, encoder_weights=True, classes=CLASSES)
        head, pace = "segmentation_head", 1
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    first = densecl.wrap(model, heads={"street": head})
    train(first, street, torch.optim.AdamW(first.parameters(), 1e-3 * pace), options.steps[0], "CamVid")
    before = score(first, "street", street_val)
    print(f"{'before':<22} CamVid mIoU {before:4.1f}", flush=True)

    for name in options.optimizers:
        for method in ("fine-tuning", "densecl"):
            torch.manual_seed(options.seed)
            if method == "densecl":
                cl = densecl.wrap(copy.deepcopy(model), heads={"street": head})
            else:
                cl = densecl.wrap(copy.deepcopy(model), heads={"street": head}, regularizers=(), norm="live")
            cl.consolidate(DataLoader(street, batch_size=8))
            cl.add_head("depth", 1, kind="regression")
            optimizer = (
                torch.optim.AdamW(cl.parameters(), 2e-4 * pace)
                if name == "adam"
                else torch.optim.SGD(cl.parameters(), 0.02 * pace, momentum=0.9)
            )
            train(cl, indoor, optimizer, options.steps[1], f"NYUv2, {method}")
            after, error = score(cl, "street", street_val), score(cl, "depth", indoor_val)
            print(
                f"{method + ', ' + name:<22} CamVid mIoU {after:4.1f} ({after / before:6.1%} kept)"
                f"   NYUv2 relative error {error:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    try:
        main()
    except densecl.DenseCLError as error:
        sys.exit(str(error))
