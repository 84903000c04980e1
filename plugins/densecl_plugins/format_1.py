"""What a checkpoint of format 1 leaves unsaid about the built-in plugins."""

from typing import Any

import densecl


@densecl.hookimpl
def densecl_migrate(manifest: dict[str, Any], found_format: int) -> None:
    if found_format != 1:
        return
    heads, regularizers = manifest["heads"], manifest["regularizers"]
    for head in heads:
        width = head.pop("branch")
        head["capacity"] = "side-branch" if width else None
        head["detached"] = bool(width) and not head["consolidated"]
        manifest["capacities"] |= {head["name"]: {"width": width}} if width else {}
    # The file has no strengths, and three methods then derived theirs from the heads.
    pending, old = ([head for head in heads if head[state]] for state in ("pending", "consolidated"))
    branches = pending and all(head["capacity"] and not head["consolidated"] for head in pending)
    shifted = len(old) == 1 and None not in (old[0]["grown_from"], old[0]["background"])
    strengths = dict.fromkeys(["distill", "mib"], 0.05 if branches else 1.0) | {"ewc": 100.0 if shifted else 2000.0}
    for name in strengths.keys() & regularizers.keys():
        regularizers[name] = {
            "options": {"strength": strengths[name]},
            "chosen": list(regularizers) == ["distill", "ewc"],
        }
