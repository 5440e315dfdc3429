"""Tensors that are lent to a backend which cannot cancel a transfer."""

import pytest
import torch

from rankgroup.torch.lending import lent


@pytest.mark.parametrize("is_numpys", [False, True])
def test_a_failed_transfer_is_cut_off_and_another_on_the_same_storage_still_arrives(is_numpys):
    flat = torch.from_numpy(torch.zeros(4).numpy()) if is_numpys else torch.zeros(4)
    with lent([flat[2:]], with_contents=False) as (succeeds,):
        with pytest.raises(TimeoutError), lent([flat[:2]], with_contents=True) as (fails,):
            raise TimeoutError
        fails.fill_(1)
        succeeds.fill_(7)
    assert flat.tolist() == [0, 0, 7, 7]
