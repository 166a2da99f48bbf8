import numpy as np
import pytest

from dpzv.data import partition


@pytest.mark.parametrize("clients", [1, 3, 4, 28, 29, 784])
def test_strips_cover_every_pixel_once(clients):
    strips = [partition.strip(28, index, clients) for index in range(clients)]
    assert all(strips)
    assert [pixel for strip in strips for pixel in strip] == list(range(784))


@pytest.mark.parametrize("patches", [False, True])
@pytest.mark.parametrize("clients", [1, 2, 3, 6, 7])
def test_boxes_cover_every_pixel_once(clients, patches):
    covered = np.zeros((10, 10), int)
    for index in range(clients):
        box = partition.box(10, index, clients, patches)
        covered[box.top : box.bottom, box.left : box.right] += 1
    assert (covered == 1).all()
