import pytest
import torch

from labkit.workloads.rendering import camera, plane, surface_depths


def test_a_plane_has_its_first_free_axis_along_the_columns():
    assert plane("y", 0.5, 3)[0, 2].tolist() == [1, 0.5, -1]


@pytest.mark.parametrize("turn", [0, 20, 180])
def test_the_camera_starts_outside_the_cube_looks_at_its_centre_and_has_z_up(turn):
    origins, directions = camera(9, turn).view(9, 9, 6).split(3, dim=-1)
    assert (origins.abs().amax(-1) > 1).all()
    torch.testing.assert_close(origins[4, 4] + 2 * directions[4, 4], torch.zeros(3))
    right, up = origins[4, 5] - origins[4, 4], origins[5, 4] - origins[4, 4]
    assert right[2] == 0 and up[2] > 0
    assert torch.linalg.cross(right, up) @ directions[4, 4] < 0  # Not a mirror image.


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.3, 0.6])
def test_the_depths_of_a_ball(level):
    rays = camera(15, reach=1)
    depths = surface_depths(rays, lambda points: 1 - points.norm(dim=1), level)
    squared_half_chord = (1 - level) ** 2 - plane("z", 0, 15).flatten(0, 1).square().sum(1)
    expected = (2 - squared_half_chord.sqrt()).nan_to_num(torch.inf)
    torch.testing.assert_close(depths, expected, atol=1e-3, rtol=0)
