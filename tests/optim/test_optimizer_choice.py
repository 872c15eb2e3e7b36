"""The `optim` keys, the probe, the schedules and the size of the state, without a training job."""

import json
import math
import sys

import pytest
import torch
from torch import nn

import vidtune
from vidtune.config.class_paths import class_paths
from vidtune.config.optimizers import LAYOUTS, OPTIMIZERS, resolve_optim
from vidtune.config.schema import Config, MemoryConfig, OptimConfig
from vidtune.errors import UserError
from vidtune.optim.factory import make_optimizer, optimizer_arguments
from vidtune.optim.groups import describe_groups
from vidtune.optim.probe import check_optimizer
from vidtune.optim.schedules import Schedule
from vidtune.optim.sizes import StateMeter
from vidtune.optim.state import join_state, split_state

CPU = torch.device("cpu")
OUTSIDE = "outside_optimizers."


def config_for(name, layout=None, **optim):
    config = Config(optim=OptimConfig(name=name, **optim))
    if layout == "step_in_backward":
        config.memory.step_in_backward = True
    elif layout:
        config.strategy.backend = "fsdp" if "fsdp" in layout else "deepspeed"
        config.strategy.stage = {"zero": 2, "zero3": 3}.get(layout)
        config.strategy.offload = "offload" in layout
    return config


def check(config):
    resolve_optim(config)
    check_optimizer(config, CPU)


def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"to_q.lora_A.weight": (4, 8), "to_q.lora_B.weight": (8, 4), "norm.weight": (8,), "conv": (4, 2, 2)}
    return {name: nn.Parameter(torch.randn(shape, generator=generator)) for name, shape in shapes.items()}


def build(parameters, lr_for=lambda name: None, **optim):
    matrices = [name for name, weight in parameters.items() if weight.ndim > 1]
    return make_optimizer(parameters, matrices, lr_for, OptimConfig(**optim), MemoryConfig())


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("adamw", {"options": {"amsgrad": True}}, "takes no optim.options"),
        ("adamw", {"schedule_options": {"gamma": 0.5}}, "takes no optim.schedule_options"),
        ("adamw", {"groups": {"lora_B": {"lr_scal": 4}}}, "Did you mean lr_scale"),
        ("adamw", {"groups": {"lora_B": 4}}, "must say what it sets"),
        ("adamw", {"groups": {"lora_B": {"lr": 1, "lr_scale": 4}}}, "both lr and lr_scale"),
        ("adamw", {"groups": {"lora_B": {"lr_scale": 0}}}, "above 0"),
        ("adamw", {"groups": {"b": {"pattern": "lora_B"}}}, "has no effect"),
        ("prodigy", {"lr": 3e-4}, "Set optim.lr=1"),
        ("prodigy", {"groups": {"lora_B": {"lr_scale": 4}}}, "one learning rate"),
        ("prodigy", {"options": {"d_coeff": 2}}, "Did you mean d_coef"),
        ("prodigy", {"options": {"d0": -1}}, "Invalid d0"),
        ("prodigy", {"options": {"eps": 1e-6}}, "Set optim.eps instead"),
        ("prodigyopt.Prodigy", {"groups": {"lora_B": {"lr_scale": 4}}}, "different lr values"),
        ("came", {"betas": [0.9, 0.99]}, "set optim.options.betas"),
        ("adafactor", {"betas": [0.9, 0.99]}, "optim.betas has no effect"),
        ("adafactor", {"eps": 1e-6}, "set optim.options.eps"),
        ("schedule_free", {"options": {"warmup_steps": 5}}, "Set optim.warmup_steps"),
        ("torch.optim.Rprop", {"weight_decay": 0.1}, "optim.weight_decay has no effect"),
        ("torch.optim.Rprop", {"groups": {"a": {"weight_decay": 0.1}}}, "has no weight decay"),
        ("torch.optim.LBFGS", {}, "fails on a few small tensors"),
        ("torch.optim.Muon", {}, "only supports 2D"),
        ("torch.nn.Linear", {}, "not a subclass of torch.optim.Optimizer"),
        (OUTSIDE + "DividesByZero", {}, "NaN for a gradient of zero"),
        (OUTSIDE + "HiddenCounter", {}, "would not resume exactly"),
        (OUTSIDE + "KeepsAnObject", {}, "cannot be saved. The state has a Identity under 'projector'"),
        (OUTSIDE + "IgnoresTheSchedule", {}, "would have no effect"),
        (OUTSIDE + "Momentum", {"options": {"beta": "high"}}, r"TypeError: .*outside_optimizers\.py, line \d+\)"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(name, settings, message):
    with pytest.raises(UserError, match=message):
        check(config_for(name, **settings))


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("memory", "optimizer", "8bit"), ("precision", "trainable", "bf16"), ("strategy", "nvme_path", "/nvme")],
)
def test_what_only_adamw_has_is_refused_for_the_others(section, key, value):
    config = config_for("came")
    setattr(getattr(config, section), key, value)
    with pytest.raises(UserError, match=r"optim\.name=came"):
        resolve_optim(config)


def test_the_shared_keys_and_the_options_reach_the_optimizer():
    shared = {"lr": 0.5, "betas": [0.8, 0.9], "eps": 1e-3, "weight_decay": 0.2}
    for name in ("prodigy", "schedule_free", "torch.optim.NAdam", OUTSIDE + "Subclass"):
        matrices, vectors = build(weights(), name=name, **shared).param_groups
        assert [matrices[key] for key in shared] == [0.5, (0.8, 0.9), 1e-3, 0.2]
        assert vectors["weight_decay"] == 0
    assert optimizer_arguments(OptimConfig("came", {"betas": [0.5, 0.6, 0.7]}))["betas"] == (0.5, 0.6, 0.7)


def test_a_missing_library_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "came_pytorch", None)
    with pytest.raises(UserError, match=r"`pip install came-pytorch`, or as vidtune's \[came\] extra"):
        check(config_for("came"))


@pytest.mark.parametrize("preset", ["model=toy", "select=lora", "select=full"])
def test_prodigy_replaces_each_default_learning_rate_with_one(preset, capsys):
    model = [] if preset == "model=toy" else ["model=wan1_3b"]
    config = vidtune.compose(*model, preset, "optim.name=prodigy", "optim.options.d_coef=2")
    assert (config.optim.lr, config.optim.options) == (1, {"d_coef": 2})
    assert "replaced" not in capsys.readouterr().out


def test_prodigy_says_so_when_it_replaces_a_typed_learning_rate(capsys):
    assert vidtune.compose("optim.name=prodigy", "optim.lr=1e-4").optim.lr == 1
    assert "optim.lr=0.0001 is replaced by 1" in capsys.readouterr().out


def test_only_classes_outside_torch_optim_need_trust():
    config = config_for("torch.optim.NAdam", schedule="torch.optim.lr_scheduler.StepLR")
    assert not [key for key, _ in class_paths(config) if key.startswith("optim.")]
    config = config_for("torch.optimal.Mine", schedule="mine.Halving")
    assert [key for key, _ in class_paths(config) if key.startswith("optim.")] == ["optim.name", "optim.schedule"]


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("torch.optim.NAdam", ()),
        ("torch.optim.SGD", ()),
        ("torch.optim.Adagrad", ("zero", "zero3")),
        (OUTSIDE + "Momentum", ()),
        (OUTSIDE + "Normalized", ("fsdp", "fsdp_offload", "zero", "zero3")),
        (OUTSIDE + "Factored", tuple(LAYOUTS)),
        # By their paths, the probe comes to the verdicts that are listed for the short names.
        *((OPTIMIZERS[name].path, OPTIMIZERS[name].unsupported) for name in ("prodigy", "came", "schedule_free")),
    ],
)
def test_the_probe_refuses_the_layouts_that_would_change_the_result(name, refused):
    for layout in set(LAYOUTS) - {"fsdp_offload"}:
        config = config_for(name, layout, lr=1.0)
        if layout in refused:
            with pytest.raises(UserError, match=f"does not work with {LAYOUTS[layout]}"):
                check(config)
        else:
            check(config)


def test_a_built_in_optimizer_is_refused_without_importing_it():
    with pytest.raises(UserError, match=r"(?s)ZeRO-1 or ZeRO-2: it factors.*Use strategy=ddp"):
        vidtune.compose("optim.name=adafactor", "strategy=zero2")


def test_groups_set_rates_by_pattern_and_the_first_match_wins():
    config = vidtune.compose(
        "optim.groups.lora_B.lr_scale=4",
        "optim.groups.rest={pattern:weight,exclude:[lora_A],lr:0.5,weight_decay:0.3}",
    ).optim
    parameters = weights()
    optimizer = build(parameters, {"to_q.lora_B.weight": 0.25}.get, lr=0.1, groups=config.groups)
    found = {id(p): (g["base_lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert [found[id(weight)] for weight in parameters.values()] == [(0.1, 0.01), (1.0, 0.01), (0.5, 0.3), (0.1, 0.01)]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"lora_C": {"lr": 1}}, "matches no parameter that trains"),
        ({"lora": {"lr_scale": 2}, "lora_B": {"lr_scale": 3}}, "earlier groups take all"),
        ({"conv": {"lr": 1}}, "from both select and optim.groups.conv.lr"),
    ],
)
def test_a_group_without_effect_is_refused(groups, message):
    with pytest.raises(UserError, match=message):
        describe_groups(weights(), {"conv": 0.5}.get, OptimConfig(groups=groups))


def test_muon_takes_the_matrices_and_adamw_the_rest():
    ours, theirs = weights(), weights()
    a, b, norm, conv = theirs.values()
    optimizers = [
        build(ours, name="muon", lr=0.1, weight_decay=0.2, betas=[0.8, 0.9], options={"momentum": 0.7}),
        torch.optim.Muon([a, b], 0.1, 0.2, momentum=0.7, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": [norm], "weight_decay": 0}, {"params": [conv]}], 0.1, (0.8, 0.9), 1e-8, 0.2),
    ]
    for _ in range(3):
        for name, weight in ours.items():
            weight.grad = torch.randn_like(weight)
            theirs[name].grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_state_of_any_shape_goes_through_tensors_and_strict_json():
    factor = torch.ones(2, 3)
    state = {"step": 3, "limit": math.inf, "pair": (0.5, None), "by_axis": {0: [factor, "a"]}, "moment": factor + 1}
    tensors, values = split_state(state)
    assert tensors.keys() == {"moment", "by_axis.0.0"}
    assert join_state(tensors, json.loads(json.dumps(values, allow_nan=False))) == state


def test_a_scheduler_class_follows_the_warmup_and_is_told_the_length():
    config = OptimConfig(lr=0.1, warmup_steps=2, schedule=OUTSIDE + "Halving", schedule_options={"floor": 0.01})
    assert [Schedule(config, 6)(step) for step in range(1, 7)] == pytest.approx([0.5, 1, 1, 0.5, 0.25, 0.1])
    theirs = Schedule(OptimConfig(warmup_steps=2, schedule="torch.optim.lr_scheduler.CosineAnnealingLR"), 9)
    ours = Schedule(OptimConfig(warmup_steps=2, schedule="cosine"), 9)
    assert [theirs(step) for step in range(1, 10)] == pytest.approx([ours(step) for step in range(1, 10)])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("StepLR", {}, "Set optim.schedule_options.step_size"),
        ("StepLR", {"step_size": 2, "gamma": -1}, "at step 3"),
        ("ReduceLROnPlateau", {}, "only on the step number"),
        ("OneCycleLR", {"max_lr": 0.1}, "cycle_momentum"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused_at_once(name, options, message):
    with pytest.raises(UserError, match=message):
        Schedule(OptimConfig(schedule=f"torch.optim.lr_scheduler.{name}", schedule_options=options), 10)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("prodigy", 4 * 2048 * 1024),
        ("muon", 2048 * 1024),
        ("adafactor", 2048 + 1024 + 1),
        ("came", 2048 * 1024 + 2 * (2048 + 1024) + 1),
        ("schedule_free", 2 * 2048 * 1024),
        ("torch.optim.SGD", 0),
    ],
)
def test_the_size_of_the_state_is_measured(name, values):
    assert StateMeter(config_for(name), CPU)(torch.empty(2048, 1024, device="meta")) == 4 * values
