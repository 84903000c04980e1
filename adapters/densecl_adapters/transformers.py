"""transformers' SegFormer and DPT. `densecl_adapters.trainer` has the `Trainer`."""

from typing import Any

import densecl

from ._family import derives_from


@densecl.hookimpl
def densecl_find_head(model: Any) -> densecl.Head | None:
    if derives_from(model, "transformers", "DPTForDepthEstimation"):
        return densecl.Head("head.head", kind="regression")
    for name, path in [("Segformer", "decode_head.classifier"), ("DPT", "head.head")]:
        if derives_from(model, "transformers", f"{name}ForSemanticSegmentation"):
            kind: Any = "segmentation" if model.config.num_labels > 1 else "multilabel"
            return densecl.Head(path, kind, ignore_index=model.config.semantic_loss_ignore_index)
    return None
