"""Teach a street-scene segmentation network indoor depth, by fine-tuning and with densecl's defaults.

python examples/street_to_depth.py DATA [--arch pspnet]

DATA holds camvid/{train,val}/{images,masks} and nyuv2/{train,val}/{images,depth}.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import segmentation_models_pytorch as smp
import torch

import densecl
from densecl_adapters import FCN8s
from densecl_benchmarks.data.loading import load
from densecl_benchmarks.evaluation import score
from densecl_benchmarks.scenario import read_scenario
from densecl_benchmarks.training import Training, make_optimizer

RATES = {"adamw": 6e-4, "sgd": 0.02}


def main(options: argparse.Namespace, cache: Path) -> None:
    scenario = read_scenario("street-to-depth-reduced")
    recipe, (street_steps, depth_steps) = scenario.training, options.steps
    street, indoor = (load(task, options.data, recipe, cache) for task in scenario.tasks)

    # The old task. Usually you have this model already.
    torch.manual_seed(options.seed)
    if options.arch == "fcn8s":  # VGG has no BatchNorm, and needs lower learning rates
        model, head, pace = FCN8s(street.channels), "head", 0.2
    else:
        model = smp.create_model(options.arch, options.encoder, encoder_weights=True, classes=street.channels)
        head, pace = "segmentation_head", 1
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    first = densecl.wrap(model, heads={"street": head}, trained=False)
    optimizer = make_optimizer(first, "adamw", 1e-3 * pace)
    Training(first, {"street": street.train}, optimizer, street_steps, recipe, options.seed).run("CamVid")
    before = score(first, "street", street.val).value
    print(f"{'before':<22} CamVid mIoU {before:4.1f}", flush=True)

    for name in options.optimizers:
        for method in ("fine-tuning", "densecl"):
            torch.manual_seed(options.seed)
            if method == "densecl":
                cl = densecl.wrap(copy.deepcopy(model), heads={"street": head})
            else:
                cl = densecl.wrap(copy.deepcopy(model), heads={"street": head}, regularizers=(), norm="live")
            cl.consolidate(batch.tensors() for batch in street.train.batches(recipe.batch))
            cl.add_head("depth", 1, kind="regression")
            optimizer = make_optimizer(cl, name, RATES[name] * pace)
            Training(cl, {"depth": indoor.train}, optimizer, depth_steps, recipe, options.seed).run(f"NYUv2, {method}")
            after, error = score(cl, "street", street.val).value, score(cl, "depth", indoor.val).value
            print(
                f"{method + ', ' + name:<22} CamVid mIoU {after:4.1f} ({after / before:6.1%} kept)"
                f"   NYUv2 relative error {error:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--arch", default="deeplabv3plus", help="fcn8s, or any smp decoder")
    parser.add_argument("--encoder", default="tu-resnet18", help="tu- and the name of a timm model")
    parser.add_argument("--optimizers", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--steps", type=int, nargs=2, default=[500, 250], metavar=("STREET", "DEPTH"))
    parser.add_argument("--seed", type=int, default=0)
    try:
        with tempfile.TemporaryDirectory() as folder:
            main(parser.parse_args(), Path(folder))
    except densecl.DenseCLError as error:
        sys.exit(str(error))
