import pytest
import torch

from kernelopt.workload.integers import vary

WAYS = ("shuffled", "varied", "left-padded")


def varied(values, how="varied", seed=0, dtype=None):
    tensor = torch.as_tensor(values, dtype=dtype).clone()
    vary(tensor, how, seed, torch.Generator().manual_seed(seed))
    return tensor


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("direction", [1, -1])
def test_sorted_offsets_stay_strictly_sorted_and_keep_their_ends(how, direction):
    offsets = [0, 13, 50, 51, 120, 170, 200][::direction]
    for seed in range(20):
        new = varied(offsets, how, seed)
        assert (new.diff() * direction > 0).all()
        assert (new[0], new[-1]) == (offsets[0], offsets[-1])
        assert new.tolist() != offsets


@pytest.mark.parametrize("keep", [0, 1])
def test_a_constant_mask_is_padded_on_either_side_or_gets_holes(keep):
    mask = torch.full((8, 16, 1), keep)
    right, holes, left = (varied(mask, *way)[..., 0] == keep for way in (("varied", 0), ("varied", 1), WAYS[2:]))
    assert right[:, 0].all() and not right[:, -1].any() and (right.int().diff() <= 0).all()
    assert left[:, -1].all() and not left[:, 0].any() and (left.int().diff() >= 0).all()
    assert holes[:, 0].all() and (holes.int().diff() > 0).any()


def test_labels_keep_their_sentinel_and_their_range():
    labels = torch.tensor([3, -100, 9, 3, 5, -100] * 50)
    new = varied(labels)
    assert (new == -100).sum() == 100
    assert set(new.tolist()) == {-100, *range(10)}


@pytest.mark.parametrize("how", WAYS)
def test_distinct_indices_stay_distinct(how):
    new = varied(torch.randperm(100)[:40] + 1, how)
    assert len(new.unique()) == 40
    assert 0 <= new.min() <= new.max() <= 100


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.uint16, torch.int32, torch.uint32])
def test_every_integer_type_is_varied_within_its_samples_range(dtype):
    new = varied([127, 5, 5, 60] * 20, dtype=dtype).long()
    assert 5 <= new.min() < new.max() <= 127
    assert len(new.unique()) > 20
