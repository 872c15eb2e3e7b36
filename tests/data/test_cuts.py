import numpy as np
import pytest

from footage import shot, shots, with_bars, with_flash
from vidtune.data.video.cuts import find_cuts

FLASHES = [(1.0,), (0.3,), (1.0, 0.6, 0.3), (0.5, 1.0, 1.0, 0.5)]


@pytest.mark.parametrize("brightness", [1, 0.5, 0.25, 0.1])
def test_cuts_are_found_to_the_frame_at_any_brightness(brightness):
    frames = shots(20, 9, 30, 1, seed=1, speed=2)
    assert find_cuts((frames * brightness).astype(np.uint8)) == [20, 29, 59]


def test_cuts_are_found_between_wide_bars_and_in_quick_succession():
    assert find_cuts(with_bars(shots(15, 15, seed=2, size=(72, 40)), columns=44)) == [15]
    assert find_cuts(shots(10, 4, 4, 4, 4, 10, seed=3)) == [10, 14, 18, 22, 26]


def test_cuts_are_found_between_fast_pans():
    assert find_cuts(shots(12, 12, 12, seed=9, speed=6)) == [12, 24]


@pytest.mark.parametrize("strengths", FLASHES)
@pytest.mark.parametrize("speed", [0, 3])
def test_a_flash_is_no_cut(strengths, speed):
    assert find_cuts(with_flash(shot(4, 30, speed=speed), 12, strengths)) == []


def test_a_flash_hides_neither_a_cut_under_it_nor_one_beside_it():
    assert find_cuts(with_flash(shots(15, 15, seed=5), 14)) == [15]
    assert find_cuts(with_flash(shots(15, 15, seed=5), 11)) == [15]


def test_fast_motion_repeated_frames_and_noise_are_no_cuts():
    assert find_cuts(shot(6, 30, speed=12)) == []
    assert find_cuts(shot(6, 12, speed=6).repeat(3, axis=0)) == []
    assert find_cuts(np.random.default_rng(0).integers(0, 6, (20, 32, 32, 3), np.uint8)) == []
    assert find_cuts(shot(6, 1)) == []


def test_a_dissolve_is_not_found():
    share = np.clip(np.arange(-10, 30) / 20, 0, 1)[:, None, None, None]
    assert find_cuts((shot(7, 40) * (1 - share) + shot(8, 40) * share).astype(np.uint8)) == []
