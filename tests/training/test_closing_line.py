"""The line that ends a run."""

from vidtune.runs.records import ClipLoss, HeldOutRecord
from vidtune.training.closing_line import closing_line


def held_out(clips, **by_step):
    return [
        HeldOutRecord(int(step[1:]), [0.5], [ClipLoss(str(n), str(n), [loss]) for n in range(clips)])
        for step, loss in by_step.items()
    ]


def test_held_out_loss_comes_before_training_loss():
    assert closing_line(held_out(12, s0=0.5, s10=0.3, s20=0.25), {None: [9.0] * 20}) == (
        "Held-out loss: 0.5000 at step 0, 0.2500 at step 20, on 12 clips."
    )
    assert closing_line(held_out(1, s0=0.5, s10=0.3, s20=None), {}) == (
        "Held-out loss: 0.5000 at step 0, not finite at step 20, on 1 clip. The lowest was 0.3000 at step 10. "
        "That is too few clips to rely on."
    )


def test_a_short_run_claims_no_trend():
    line = closing_line([], {None: [1.0] * 10 + [0.0] * 10})
    assert line.startswith("Training loss: 0.5000 on average.") and "at least 100 steps" in line
    assert closing_line([], {}) is None


def test_a_long_run_gives_means_with_their_errors():
    line = closing_line([], {None: [0.0, 2.0] * 25 + [7.0] * 20 + [0.5] * 50})
    assert "1.0000 ± 0.1429 over the first 50 steps, 0.5000 ± 0.0000 over the last" in line
    assert "the first 200 steps" in closing_line([], {None: [1.0] * 2000})
