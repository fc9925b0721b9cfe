import json

import numpy as np
import pytest

from sockeye_like import Interrupted
from sockeye_like.data import batching
from sockeye_like.data.batching import BlockBatchLoader, Examples, Lengths, ShuffledBatchLoader
from sockeye_like.data.options import OrderOptions
from test.helpers.faults import signalled_after
from test.helpers.runs import assert_same_run


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(batching, "BLOCK_SIZE", 200)


def lengths_of(rows):
    return Lengths(rows % 7 + 1, rows % 7 + 1)


def options_of(size):
    return OrderOptions(batch_type="sentence", batch_size=size)


def loader_of(sizes=(1003,), weights=(), size=16, seed=1, state=None):
    everything = np.arange(sum(sizes))
    examples = Examples(sizes, weights, lambda rows: lengths_of(everything[rows]), np.ndarray.tolist)
    batch_loader = BlockBatchLoader(examples, options_of(size), seed)
    if state:
        batch_loader.load_state_dict(json.loads(json.dumps(state)))
    return batch_loader


def take(batch_loader, times, count=1):
    return [batch.load() for _ in range(times) for batch in batch_loader.take(count)]


def rest_of_epoch(batch_loader, count=1):
    epoch, batches = batch_loader.epoch, []
    while batch_loader.epoch == epoch:
        batches += take(batch_loader, 1, count)
    return batches


@pytest.mark.parametrize("total", [200, 201, 1003, 5000])
def test_each_example_comes_once_an_epoch_however_many_batches_an_update_takes(total):
    single, several = loader_of([total]), loader_of([total])
    first, second = rest_of_epoch(single), rest_of_epoch(single)
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(range(total))
    assert [first, second] == [rest_of_epoch(several, 5), rest_of_epoch(several, 40)] and first != second
    assert first != rest_of_epoch(loader_of([total], seed=2))


def test_peeking_shows_what_is_taken_and_progress_only_grows():
    batch_loader, progress = loader_of(), [0.0]
    while not batch_loader.epoch:
        assert [batch.load() for batch in batch_loader.peek(17)][:3] == take(batch_loader, 1, 3)
        progress.append(batch_loader.epochs_done)
    assert progress == sorted(set(progress)) and progress[-1] == 1
    assert batch_loader.batches_in_epoch == pytest.approx(len(rest_of_epoch(batch_loader)), rel=0.1)


@pytest.mark.parametrize("weights", [(), (1, 3)])
def test_a_resume_at_any_batch_goes_on_alike_even_if_blocks_have_since_grown(monkeypatch, weights):
    batch_loader, states, batches = loader_of((900, 103), weights), [], []
    for _ in range(90):
        states.append(batch_loader.state_dict())
        batches += take(batch_loader, 1)
    monkeypatch.setattr(batching, "BLOCK_SIZE", 10**6)
    for number, state in enumerate(states[:75]):
        assert take(loader_of((900, 103), weights, state=state), 15) == batches[number : number + 15]


def test_new_settings_in_mid_epoch_neither_repeat_nor_skip_an_example():
    seen, state = [], None
    for size, seed in [(16, 1), (5, 1), (5, 2), (16, 3)]:
        batch_loader = loader_of(size=size, seed=seed, state=state)
        seen += take(batch_loader, 14)
        state = batch_loader.state_dict()
    assert sorted(sum(seen + rest_of_epoch(batch_loader), [])) == list(range(1003))


@pytest.mark.parametrize("taken", [0, 5])
def test_an_epoch_that_was_planned_whole_ends_so_and_the_next_is_in_blocks(taken):
    whole = ShuffledBatchLoader(lengths_of(np.arange(1003)), np.ndarray.tolist, options_of(16), 1)
    take(whole, taken)
    in_blocks, batch_loader = loader_of(), loader_of(state=whole.state_dict())
    first = take(batch_loader, 3)
    batch_loader = loader_of(state=batch_loader.state_dict())
    first_in_blocks = rest_of_epoch(in_blocks)
    assert first + rest_of_epoch(batch_loader) == (rest_of_epoch(whole) if taken else first_in_blocks)
    assert rest_of_epoch(batch_loader) == rest_of_epoch(in_blocks)


def test_a_corpus_that_is_sorted_by_domain_is_mixed_in_each_batch(monkeypatch):
    monkeypatch.setattr(batching, "BLOCK_SIZE", 5000)
    shares = [np.mean(np.array(batch) < 25_000) for batch in rest_of_epoch(loader_of([50_000], size=100)) if batch[50:]]
    # Independent draws would give 0.05.
    assert np.std(shares) < 0.06


def test_corpora_are_drawn_by_weight_and_as_evenly_as_can_be():
    batch_loader = loader_of((900, 100), (3, 1))
    first, second = (np.bincount(sum(rest_of_epoch(batch_loader), []), minlength=1000) for _ in range(2))
    assert (first[:900].sum(), first[900:].sum()) == (750, 250)
    assert (set(first[:900]), set(first[900:])) == ({0, 1}, {2, 3}) and (first != second).any()
    assert np.ptp(first[:900].reshape(9, 100).sum(1)) <= 2


def test_training_in_blocks_resumes_exactly(run, monkeypatch):
    monkeypatch.setattr(batching, "BLOCK_SIZE", 20)
    unbroken, flags = run.beside("unbroken"), "--max-num-epochs 2 --update-interval 2 --checkpoint-each-epoch"
    flags += " --learning-rate-scheduler-type linear-decay"
    unbroken.train(flags)
    with signalled_after(2), pytest.raises(Interrupted):
        run.train(f"{flags} --loader-workers 2")
    run.train(flags)
    assert_same_run(run, unbroken)
    assert run.column("epoch") == [1, 2]
