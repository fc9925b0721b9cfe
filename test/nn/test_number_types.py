import torch

from sockeye_like.nn.number_types import in_number_type


def test_no_part_of_an_int8_model_is_in_train_mode():
    model = in_number_type(torch.nn.Sequential(torch.nn.Linear(4, 4)).eval(), "int8", torch.device("cpu"))
    assert not any(module.training for module in model.modules())
