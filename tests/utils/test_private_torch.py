"""Only utils/torch_compat.py uses private torch APIs."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"

# Private to torch, although they do not look it or are only ever seen as strings.
HIDDEN = {"found_inf", "grad_scale", "cache_hash", "_growth_tracker"}
# The source does not say whose an attribute is, so every private one counts as torch's unless it is listed here.
NAMED_TUPLE = {"_asdict", "_fields", "_make", "_replace"}
OTHER_LIBRARIES = {
    "os": {"_exit"},
    "hydra": {"_target_"},
    "diffusers and transformers": {"_keep_in_fp32_modules", "_keys_to_ignore_on_load_unexpected"},
    "deepspeed": {
        "_convert_to_zero_parameters",
        "_get_param_partition_group",
        "_get_param_partition_rank",
        "_hp_mapping",
        "_optimizer_states_and_gradient_swap_in",
        "_partition_all_parameters",
        "_reassign_or_swap_out_partitioned_parameters",
        "_release_swap_buffers",
        "_sub_group_optimizer",
        "_swappable_optimizer_subgroup",
        "_writeback_swap_state",
    },
}
ALLOWED = NAMED_TUPLE.union(*OTHER_LIBRARIES.values())


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(tree):
    """Return the functions, classes and attributes of `self` that a module defines."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif is_on_self(node) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
    return names


def is_on_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def imported_paths(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def accessed_attribute(node):
    """Return the attribute that a node names on something other than `self`, directly or through `getattr`."""
    if isinstance(node, ast.Attribute) and not is_on_self(node):
        return node.attr
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr", "setattr"):
        return getattr(node.args[1], "value", None) if isinstance(node.args[1], ast.Constant) else None
    return None


def private_uses(code):
    """Yield the line and the name of each use of a private torch API."""
    tree = ast.parse(code)
    own = names_defined_in(tree)
    for node in ast.walk(tree):
        for path in imported_paths(node):
            if path.startswith("torch.") and any(is_private(part) for part in path.split(".")):
                yield node.lineno, path
        name = accessed_attribute(node)
        if name in HIDDEN or (name and is_private(name) and name not in ALLOWED and name not in own):
            yield node.lineno, name
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in HIDDEN:
            yield node.lineno, node.value


def test_no_other_module_uses_a_private_torch_api():
    paths = [path for path in sorted(SOURCE.rglob("*.py")) if path.name != "torch_compat.py"]
    found = []
    for path in paths:
        for line, name in private_uses(path.read_text(encoding="utf-8")):
            found.append(f"{path.relative_to(SOURCE)}:{line}: {name}")
    assert paths
    assert not found, "Wrap these in utils/torch_compat.py, or list them in OTHER_LIBRARIES:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.utils._pytree import tree_leaves",
        "torch._foreach_add_(a, b)",
        "torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)",
        "self.tensor.untyped_storage()._cdata",
        "getattr(tensor, '_local_tensor')",
        "optimizer.found_inf = flag",
        "state['_growth_tracker']",
    ],
)
def test_the_scan_finds_each_kind_of_use(code):
    assert list(private_uses(code))


def test_the_scan_passes_public_apis_and_a_modules_own_names():
    code = "from torch import nn\nself._size = torch.__version__\nother._size\nbucket._replace(frames=1)"
    assert not list(private_uses(code))
