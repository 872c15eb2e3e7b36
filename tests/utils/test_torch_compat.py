"""Each private torch API still does what its wrapper says. Run these first after upgrading torch."""

import datetime
import getpass
import os

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.attention import SDPBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import flop_registry

from vidtune.utils import torch_compat

aten = torch.ops.aten


class RecordOperators(torch_compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_groups_that_are_made_without_a_timeout_get_the_new_default(one_rank, monkeypatch):
    for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
        # This fails if torch has renamed the variable, and otherwise restores it afterwards.
        monkeypatch.setattr(distributed.distributed_c10d, name, getattr(distributed.distributed_c10d, name))
    torch_compat.set_default_group_timeout(datetime.timedelta(hours=5))
    assert distributed.new_group([0])._get_backend(torch.device("cpu")).options._timeout == datetime.timedelta(hours=5)


def test_a_flattened_tree_is_put_together_again():
    leaves, structure = torch_compat.tree_flatten((1, {"a": [2, None]}))
    assert leaves == [1, 2, None]
    assert torch_compat.tree_unflatten([3, 4, 5], structure) == (3, {"a": [4, 5]})


def test_tensor_leaves_finds_nested_tensors_in_order():
    tree = (torch.tensor(1), "text", {"a": [None, torch.tensor(2)]})
    assert [int(tensor) for tensor in torch_compat.tensor_leaves(tree)] == [1, 2]


def test_map_tensors_changes_only_tensors():
    assert torch_compat.map_tensors(torch.neg, (1, {"a": torch.tensor(2)})) == (1, {"a": -2})


def test_a_dispatch_mode_sees_the_operators_of_the_backward_pass_too():
    x = torch.ones(2, 2, requires_grad=True)
    with RecordOperators() as recorder:
        (x @ x).sum().backward()
    operators = [operator for operator, _ in recorder.calls]
    assert operators.count(aten.mm.default) == 3
    assert all(isinstance(operator, torch_compat.Operator) for operator in operators)


def test_operator_name_has_a_suffix_only_for_other_overloads():
    assert torch_compat.operator_name(aten.mm.default) == "aten::mm"
    assert torch_compat.operator_name(aten.add.Tensor) == "aten::add.Tensor"


def test_operator_packet_keys_the_flop_formulas():
    assert torch_compat.operator_packet(aten.mm.default) in flop_registry


def test_mutates_arguments_tells_in_place_operators():
    assert torch_compat.mutates_arguments(aten.add_.Tensor)
    assert not torch_compat.mutates_arguments(aten.add.Tensor)


def test_storage_id_is_shared_by_views_even_of_fake_tensors():
    with torch_compat.fake_tensor_mode():
        fake = torch.empty(4)
    for tensor in (torch.empty(4), fake):
        related = (tensor, tensor[2:], tensor.clone())
        own, view, copy = (torch_compat.storage_id(each.untyped_storage()) for each in related)
        assert own == view != copy


def test_fake_tensors_take_no_memory_and_mix_with_real_ones():
    real = torch.ones(1)
    with torch_compat.fake_tensor_mode():
        result = torch.empty(2**50) + real
    assert result.shape == (2**50,) and result.device.type == "cpu"


@pytest.mark.parametrize(
    ("backend", "name", "options"),
    [
        (SDPBackend.FLASH_ATTENTION, "flash", {}),
        (SDPBackend.CUDNN_ATTENTION, "cudnn", {"attn_bias": None, "compute_log_sumexp": True}),
        (SDPBackend.EFFICIENT_ATTENTION, "efficient", {"attn_bias": None, "compute_log_sumexp": True}),
    ],
)
def test_fused_attention_calls_the_named_operator(backend, name, options):
    # The kernels need CUDA, but meta tensors check the operator's signature and the order of its results.
    query = torch.empty(1, 2, 16, 8, dtype=torch.bfloat16, device="meta")
    key = torch.empty(1, 2, 4, 8, dtype=torch.bfloat16, device="meta")
    with RecordOperators() as recorder:
        output = torch_compat.fused_attention(backend, query, key, key)
    ((operator, args),) = recorder.calls
    names = [argument.name for argument in operator._schema.arguments]
    assert torch_compat.operator_name(operator) == f"aten::_scaled_dot_product_{name}_attention"
    assert dict(zip(names[3:], args[3:], strict=False)) == options
    assert output.shape == query.shape


def test_remove_child_keeps_the_numbers_of_the_rest():
    layers = nn.ModuleList(nn.Identity() for _ in range(3))
    torch_compat.remove_child(layers, "1")
    assert [name for name, _ in layers.named_children()] == ["0", "2"]


def test_local_tensor_shares_the_shards_memory(one_rank):
    plain = torch.zeros(4)
    sharded = DTensor.from_local(torch.zeros(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    local = torch_compat.local_tensor(sharded).add_(1)
    assert not isinstance(local, DTensor) and sharded.full_tensor().tolist() == [1, 1, 1, 1]
    assert torch_compat.local_tensor(plain) is plain


def test_ddp_ignores_what_is_excluded(one_rank):
    model = nn.Linear(2, 2)
    torch_compat.exclude_from_ddp(model, iter(["bias"]))
    assert DistributedDataParallel(model).parameters_to_ignore == {"bias"}


def test_foreach_lerp_moves_each_tensor_in_place():
    tensors = [torch.zeros(1), torch.ones(2)]
    torch_compat.foreach_lerp_(tensors, [torch.full((1,), 4.0), torch.full((2,), 5.0)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[1], [2, 2]]


def test_a_skipped_fused_step_changes_nothing():
    parameter = nn.Parameter(torch.ones(1))
    parameter.grad = torch.ones(1)
    optimizer = torch.optim.AdamW([parameter], lr=0.5, weight_decay=0, fused=True)
    torch_compat.skip_fused_step_if(optimizer, torch.tensor(True))
    optimizer.step()
    assert parameter.item() == 1 and optimizer.state[parameter]["step"] == 0
    torch_compat.skip_fused_step_if(optimizer, torch.tensor(False))
    optimizer.step()
    assert parameter.item() == pytest.approx(0.5)


def test_a_restored_grad_scaler_goes_on_counting():
    parameter = nn.Parameter(torch.ones(()))
    scaler = torch.amp.GradScaler("cpu")
    torch_compat.set_grad_scaler_state(scaler, 8.0, 5)
    scaler.scale(parameter).backward()
    scaler.step(torch.optim.SGD([parameter]))
    scaler.update()
    assert torch_compat.grad_scaler_state(scaler) == (8.0, 6)


def test_a_disabled_grad_scaler_has_no_state():
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    torch_compat.set_grad_scaler_state(scaler, 8.0, 5)
    assert torch_compat.grad_scaler_state(scaler) is None


def test_configure_dynamo_sets_options_that_exist():
    config = torch._dynamo.config
    # `patch` refuses an unknown option, and puts the old values back.
    options = {"optimize_ddp": True, "skip_fwd_side_effects_in_bwd_under_checkpoint": False}
    with config.patch(recompile_limit=1, accumulated_recompile_limit=1, **options):
        torch_compat.configure_dynamo(recompile_limit=77, optimize_ddp=False)
        assert config.skip_fwd_side_effects_in_bwd_under_checkpoint
        assert (config.recompile_limit, config.accumulated_recompile_limit, config.optimize_ddp) == (77, 77, False)


@pytest.mark.parametrize(("default", "limited"), [(32, 8), (2, 2)])
def test_the_compilers_workers_are_limited_and_never_added_to(default, limited):
    from torch._inductor import async_compile, config

    with config.patch(compile_threads=default):
        torch_compat.limit_compile_workers(8)
        assert async_compile.get_compile_threads() == limited


def test_the_default_inductor_cache_ignores_the_users_choice(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert torch_compat.default_inductor_cache_dir().endswith(f"{os.sep}torchinductor_{getpass.getuser()}")


def test_a_graph_break_raises_the_compile_error():
    def breaks(x):
        torch._dynamo.graph_break()
        return x

    with pytest.raises(torch_compat.compile_error_type()):
        torch.compile(breaks, backend="eager", fullgraph=True)(torch.ones(1))


def test_the_compiler_finds_a_context_functions_cache_key():
    from torch._functorch._aot_autograd.autograd_cache import _collect_context_fn_hashes

    def context_fn():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE)

    def collect_keys(graph, inputs):
        keys.extend(_collect_context_fn_hashes(graph))
        return lambda *inputs: inputs

    def block(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=context_fn)

    keys = []
    torch_compat.set_compile_cache_key(context_fn, "a policy")
    torch.compile(block, backend=collect_keys, fullgraph=True)(torch.ones(1, requires_grad=True))
    assert keys == ["a policy"]


def test_a_ready_made_summary_reaches_the_event_file(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(tmp_path)) as writer:
        torch_compat.add_tensorboard_summary(writer, Summary(value=[Summary.Value(tag="loss", simple_value=2)]), 7)
    (event,) = accumulator.EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert (event.step, event.value) == (7, 2)


def test_saved_storage_offset_is_where_the_file_has_the_data(tmp_path):
    path = tmp_path / "saved.pt"
    letters = torch.tensor(list(b"some letters"), dtype=torch.uint8)
    torch.save([torch.zeros(50), letters[5:], torch.empty(2, device="meta")], path)
    _, view, meta = torch.load(path, map_location="meta", weights_only=True)
    assert torch_compat.saved_storage_offset(view) == path.read_bytes().index(b"some letters")
    assert torch_compat.saved_storage_offset(meta) is None
