import threading

import torch

from labkit.base.allocations import allocations


def test_the_release_of_an_older_tensor_is_left_out():
    kept = []
    assert allocations(lambda: kept.append(torch.empty(10))) == [40]
    assert allocations(lambda: (kept.clear(), torch.empty(5).shape)) == [20, -20]


def test_another_threads_tensors_are_left_out():
    thread = threading.Thread(target=lambda: torch.empty(100))
    assert allocations(lambda: (thread.start(), thread.join(), torch.empty(1).shape)) == [4, -4]


def test_inside_a_profile_the_threads_settings_hold_and_the_profile_goes_on():
    seen = []

    def run():
        seen.append((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        torch.empty(100)

    with torch.autograd.profiler.profile() as profile, torch.no_grad(), torch.autocast("cpu"):
        assert allocations(run) == [400, -400]
        torch.ones(1).sin()
    assert seen == [(False, True)]
    assert "aten::sin" in {event.name for event in profile.function_events}
