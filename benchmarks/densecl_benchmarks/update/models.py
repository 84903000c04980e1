"""Opening MODEL: a folder, a name on the hub, or a function."""

import copy
import importlib
import re
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

import densecl
from densecl import DenseCLError
from densecl.extend import needs_extra

from ..data.class_lists import read_json
from ..data.listing import visible
from .options import Options
from .preprocessing import ALBUMENTATIONS, ENCODER, NESTED, PROCESSOR, Preprocessing
from .record import LEARNER, WORK, Record, read_record
from .weights import is_learner, load_weights

CONFIG, WEIGHTS = "config.json", "model.safetensors"
FUNCTION = re.compile(r"(?P<module>.+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)")


@dataclass
class Source:
    """The model as it came. It is never trained: each learner gets a copy.

    Attributes:
        files: The contents of its configuration files, by name.
        checkpoint, record: What an earlier update left, or `cl.save`.
    """

    model: nn.Module
    files: dict[str, Any] = field(default_factory=dict)
    checkpoint: Path | None = None
    record: Record | None = None
    function: str | None = None

    def learner(self, device: torch.device, kind: str | None = None, saved: Path | None = None) -> densecl.Learner:
        """As it came, or as it was `saved`. `kind` is that of the model's own head, where the model leaves it open."""
        heads = {"main": densecl.Head(kind=kind)} if kind else None
        if self.record:
            name, notes = next(iter(self.record.heads.items()))
            heads = {name: densecl.Head(kind=notes.kind)}
        cl = densecl.wrap(copy.deepcopy(self.model).to(device), heads)
        if saved := saved or self.checkpoint:
            cl.load(saved)
        return cl

    def setting(self, name: str) -> Any:
        config = getattr(self.model, "config", None)
        return config.get(name) if isinstance(config, dict) else getattr(config, name, None)

    def class_names(self) -> dict[int, str]:
        given = self.setting("id2label") or {}
        return {int(number): str(name) for number, name in given.items() if name != f"LABEL_{number}"}

    def encoder_preprocessing(self) -> Preprocessing | None:
        """That of an smp model's encoder, if it started from pretrained weights."""
        config = self.files.get(CONFIG) or {name: self.setting(name) for name in ("encoder_name", "encoder_weights")}
        if not (config.get("encoder_name") and config.get("encoder_weights")):
            return None
        name, weights = str(config["encoder_name"]), config["encoder_weights"]
        if name.startswith("tu-"):
            import timm

            found = timm.is_model(name[3:]) and timm.get_pretrained_cfg(name[3:], allow_unregistered=True)
            return Preprocessing(ENCODER, tuple(found.mean), tuple(found.std)) if found else None
        # smp's get_preprocessing_params would ask the hub.
        centred = name.startswith(("inception", "xception")) or weights == "advprop"
        return Preprocessing(ENCODER, (0.5,) * 3, (0.5,) * 3) if centred else None


def open_model(options: Options) -> Source:
    torch.manual_seed(options.seed)
    weights, folder = options.weights, Path(options.model).expanduser()
    if not folder.exists() and (match := FUNCTION.fullmatch(options.model)):
        source = Source(_called(match["module"], match["name"]), function=options.model)
    else:
        source = _from_folder(folder if folder.exists() else _downloaded(options.model))
    if weights and weights.name in (WEIGHTS, LEARNER) and read_record(weights.parent):
        weights = weights.parent  # or the earlier tasks' protection would be left behind
    if weights and weights.is_dir():
        source.record, source.checkpoint = _earlier_update(weights)
        source.files |= _configuration(weights)
        weights = None if source.record else weights / WEIGHTS
    if weights and is_learner(weights):
        source.checkpoint = weights
    elif weights:
        source.checkpoint = source.record = None
        load_weights(source.model, weights)
    source.model.float().eval()
    if broken := [name for name, each in source.model.named_parameters() if not each.isfinite().all()]:
        raise DenseCLError(f"The model's {broken[0]} holds NaN or infinite values.")
    return source


def _called(module: str, name: str) -> nn.Module:
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    if str(folder.absolute()) not in sys.path:  # as `python script.py` has it; the function may import more later
        sys.path.insert(0, str(folder.absolute()))
    try:
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
        model = found if isinstance(found, nn.Module) else found()
    except Exception as error:  # the user's code
        raise DenseCLError(f"Could not call {name}() in {module}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise DenseCLError(f"{module}:{name} must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
        has_weights = any(folder.glob("*.safetensors"))
        return folder if has_weights else Path(snapshot_download(name, allow_patterns=["*.json", "pytorch_model*.bin"]))
    except Exception as error:  # of the name, the network or the hub
        cause = str(error).strip().partition("\n")[0]
        raise DenseCLError(f"There is no folder {name}, and the hub gave no such model: {cause}") from error


def _configuration(folder: Path) -> dict[str, Any]:
    paths = {path.name.lower(): path for path in visible(folder)}
    files = {name: read_json(paths[name]) for name in (CONFIG, PROCESSOR, NESTED, ALBUMENTATIONS) if name in paths}
    if wrong := [name for name, contents in files.items() if not isinstance(contents, dict)]:
        raise DenseCLError(f"{folder / wrong[0]} must hold one JSON object.")
    return files


def _earlier_update(folder: Path) -> tuple[Record | None, Path | None]:
    record = read_record(folder)
    if record is None and (folder / WORK).exists():
        raise DenseCLError(f"The update into {folder} has not finished. Run its command again.")
    if record and not (folder / LEARNER).exists():
        raise DenseCLError(
            f"{folder / LEARNER} is missing, and with it the old tasks' protection. Put it back or, to start "
            "from the bare model, remove update.json."
        )
    return record, folder / LEARNER if record or (folder / LEARNER).exists() else None


def _from_folder(folder: Path) -> Source:
    as_function = "Name the function that builds the model: densecl update {} NEW_DATA --weights "
    if not folder.is_dir():
        hint = as_function.format("package.module:function") + shlex.quote(str(folder))
        raise DenseCLError(f"{folder} is a file, and MODEL is a save_pretrained folder. {hint}")
    (record, checkpoint), files = _earlier_update(folder), _configuration(folder)
    config = files.get(CONFIG, {})
    if (record and record.function) or not ("_model_class" in config or "model_type" in config):
        function = shlex.quote(record.function if record and record.function else "package.module:function")
        hint = as_function.format(function) + shlex.quote(str(folder))
        raise DenseCLError(f"{folder} has no {CONFIG} of smp or transformers, and opening it runs no code. {hint}")
    source = Source(from_pretrained(folder, config), files, checkpoint, record)
    if checkpoint:
        saved = source.learner(torch.device("cpu")).model.state_dict()
        if not all(torch.equal(each, saved[name].to(each)) for name, each in source.model.state_dict().items()):
            raise DenseCLError(
                f"The model in {folder} has other weights than its {LEARNER}. To go on from the model as it is, "
                "move that file and update.json away."
            )
    return source


def from_pretrained(folder: Path, config: dict[str, Any]) -> nn.Module:
    try:
        return _smp(folder, config) if "_model_class" in config else _transformers(folder, config)
    except DenseCLError:
        raise
    except Exception as error:  # the families have errors of their own
        raise DenseCLError(f"Could not open the model in {folder}: {type(error).__name__}: {error}") from error


def _smp(folder: Path, config: dict[str, Any]) -> nn.Module:
    import segmentation_models_pytorch as smp

    densecl.check_choice("smp model", name := str(config["_model_class"]).lower(), smp.MODEL_ARCHITECTURES_MAPPING)
    # The encoder's pretrained weights would be downloaded, only to be replaced.
    arguments = {key: value for key, value in config.items() if key[:1] != "_"} | {"encoder_weights": None}
    model: nn.Module = smp.MODEL_ARCHITECTURES_MAPPING[name](**arguments)
    older = folder / "pytorch_model.bin"
    load_weights(model, older if older.exists() and not (folder / WEIGHTS).exists() else folder / WEIGHTS)
    return model


def _transformers(folder: Path, config: dict[str, Any]) -> nn.Module:
    with needs_extra("transformers", "This model"):
        import transformers

    family: Any = getattr(transformers, name := (config.get("architectures") or [""])[0], None)
    if transformers.PreTrainedModel not in getattr(family, "__mro__", ()):
        raise DenseCLError(
            f"The architecture in {folder / CONFIG}, {name!r}, is none of transformers' own. "
            "Give package.module:function as MODEL."
        )
    transformers.utils.logging.disable_progress_bar()
    settings = family.config_class.from_dict(copy.deepcopy(config))
    model, found = family.from_pretrained(folder, config=settings, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(found["missing_keys"]):
        raise DenseCLError(f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model  # type: ignore[no-any-return]
