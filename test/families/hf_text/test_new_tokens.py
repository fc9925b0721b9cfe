from types import SimpleNamespace

import numpy as np
import torch
import transformers

from sockeye_like.families.hf_text.new_tokens import grow


def test_a_rare_capital_is_as_strong_as_a_common_one_if_its_small_letter_is_common():
    """Otherwise T5 writes Äffnen for Öffnen."""
    counts = {"<pad>": 0, "</s>": 0, "<unk>": 0, "ä": 30, "ö": 0, "▁schön": 30, "L": 9, "Ä": 40, "Ö": 2, "Ł": 1}
    config = transformers.T5Config(vocab_size=7, d_model=512, d_ff=4, d_kv=2, num_heads=1, num_layers=1)
    network = transformers.T5ForConditionalGeneration(config)
    with torch.no_grad():
        network.shared.weight.copy_(torch.eye(7, 512))
    target = SimpleNamespace(vocabulary=SimpleNamespace(tokens=list(counts)))
    corpus = SimpleNamespace(target=SimpleNamespace(frequencies=lambda _: np.array(list(counts.values()))))
    grow(network, SimpleNamespace(tokenizers=SimpleNamespace(target=target), corpus=corpus), 2, [])
    # What the model gives each when it means the unknown token, and when it leans to ä or to ö
    unknown, for_a, for_o = (network.lm_head.weight[7:, columns].sum(1) for columns in ([2], [2, 3], [2, 4]))
    assert abs(unknown[0] - unknown[1]) < 0.1 < unknown[1] - unknown[2]
    assert (for_a.argmax(), for_o.argmax()) == (0, 1)
