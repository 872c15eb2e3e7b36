"""`speed.shortcuts=auto`: what it measures, what it chooses, and that a run keeps the choice."""

import pytest

import ranks
import vidtune
from harness import largest_difference, steps_of, trained_weights
from vidtune.training.shortcut_trial import Measurement, NoiseRange, ShortcutTrial, best_routing
from vidtune.training.shortcuts import Routing

RANGES = [NoiseRange(low, high, (low + high) / 2, 1) for low, high in ((0, 0.5), (0.5, 0.8), (0.8, 1))]
FLAT = "model.adapter=routed_models.Flat"
AUTO = ("select=lora", "speed.shortcuts=auto", "data.buckets=[[64,64]]", "train.batch_size=1", "train.steps=5")


def measured(cost, *errors):
    return [Measurement(cost, error) for error in errors]


def test_the_ratio_and_the_adjacent_levels_that_save_most_are_chosen():
    results = {0.25: measured(0.7, 0.1, 0.1, 0.1), 0.5: measured(0.35, 0.2, 0.3, 1.1)}
    assert best_routing(RANGES, results) == Routing(0.5, 0, 0.8)
    results[0.5] = measured(0.35, 0.2, 1.1, 0.3)
    assert best_routing(RANGES, results) == Routing(0.25, 0, 1)


@pytest.mark.parametrize(("cost", "error"), [(0.7, 0.4), (0.1, 1.2), (0.1, float("nan"))])
def test_a_shortcut_that_saves_too_little_or_errs_too_much_is_not_used(cost, error):
    assert best_routing(RANGES, {0.5: measured(cost, error, error, error)}) == Routing()


@pytest.mark.slow
def test_a_planted_harmful_shortcut_is_rejected(jobs, capsys):
    def choice(adapter):
        run = jobs.train("wan_t2v", *AUTO, f"model.adapter=routed_models.{adapter}", "speed.token_routing=0.5")
        failed = capsys.readouterr().out.count(" fails")
        return run.result["shortcuts"], failed, {ratio for (ratio,) in steps_of(run, "token_routing")}

    assert choice("HarmedByRouting") == ([], 4, {None})
    assert choice("Flat") == (["speed.token_routing=0.5"], 0, {0.5})


@pytest.mark.slow
def test_the_trial_leaves_no_trace_and_a_resumed_run_keeps_its_choice(jobs, monkeypatch, capsys):
    common = ("wan_t2v", *AUTO, "ema.decay=0.9", FLAT)
    config = jobs.config(*common)
    chosen = jobs.witnessed(config, stop=2).result["shortcuts"]
    assert chosen
    monkeypatch.setattr(ShortcutTrial, "choose", None)
    resumed = jobs.witnessed(config)
    assert f"chose earlier in this run: {' '.join(chosen)}" in capsys.readouterr().out

    by_hand = jobs.witnessed(jobs.config(*common, "speed.shortcuts=manual", *chosen))
    assert steps_of(resumed, "loss", "token_routing") == steps_of(by_hand, "loss", "token_routing")
    assert largest_difference(trained_weights(resumed), trained_weights(by_hand)) == 0


@pytest.mark.exhaustive
def test_the_toy_rejects_routing_nearly_all_of_its_tokens(tmp_path):
    quiet = ("validation.enabled=false", "run.export=false", "train.steps=4", "train.batch_size=2", "select=lora")
    run = vidtune.train(
        vidtune.compose(*quiet, "speed.shortcuts=auto", "speed.token_routing=0.95", f"run.dir={tmp_path}")
    )
    assert not any("routing" in override for override in run.result["shortcuts"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides",
    [
        ("wan_t2v", "select=full"),
        ("wan_t2v", "precision=fp16"),
        ("wan_t2v_two_experts", "model.options.expert=both", "objective.shift=7"),
    ],
)
def test_two_ranks_choose_and_train_as_one_process_does(jobs, tmp_path, overrides):
    common = (overrides[0], *AUTO, "train.batch_size=2", "optim.eps=1e-4", FLAT, *overrides[1:])
    alone = jobs.train(*common)
    assert alone.result["shortcuts"]
    for run in ranks.train_all([jobs.config(*common, f"strategy={name}") for name in ("ddp", "fsdp")], tmp_path, 2):
        assert run.result["shortcuts"] == alone.result["shortcuts"]
        tolerance = 2e-3 if "precision=fp16" in overrides else 1e-5
        assert largest_difference(trained_weights(run), trained_weights(alone)) < tolerance


@pytest.mark.slow
def test_a_ratio_of_zero_turns_off_the_routing_that_the_trial_chose(jobs, capsys):
    config = jobs.config("wan_t2v", *AUTO, FLAT)
    assert jobs.witnessed(config, stop=2).result["shortcuts"]
    capsys.readouterr()
    config.speed.token_routing = 0.0
    run = jobs.witnessed(config)
    assert [bool(ratio) for (ratio,) in steps_of(run, "token_routing")] == [True, True, False, False, False]
    assert "speed.shortcuts=auto chose" not in capsys.readouterr().out
