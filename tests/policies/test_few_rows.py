import copy

import pytest
import torch
from torch import nn

from rllib_lite.language.model.few_rows import FewRowsLinear, tune_for_few_rows


@pytest.mark.parametrize("shape", [(1, 1), (16, 1), (3, 5), (9,), (2, 50)])
@torch.no_grad()
def test_tuned_layers_give_what_plain_ones_do(shape):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(200, 400), nn.Linear(400, 300, bias=False), nn.Linear(300, 2))
    tuned = copy.deepcopy(plain)
    tune_for_few_rows(tuned, range(8, 65))
    assert [type(layer) for layer in tuned] == [FewRowsLinear, FewRowsLinear, nn.Linear]
    inputs = torch.randn(*shape, 200)
    torch.testing.assert_close(tuned(inputs), plain(inputs))
