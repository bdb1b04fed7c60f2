"""A language model on two ranks."""

import torch
import torch.distributed as dist

import headstart
from tests.distributed import run_on_ranks
from tests.language_models import VOCAB_SIZE, NanoGPT, assert_classes_are_clustered, make_corpus


def initialize_on_half_of_the_vocabulary(rank):
    token_ids = make_corpus().chunk(2)[rank] % (VOCAB_SIZE // 2) + rank * VOCAB_SIZE // 2
    model = NanoGPT()
    headstart.initialize(model, token_ids, token_ids.roll(-1, 1), seed=0, group=dist.group.WORLD)
    return model.state_dict()


def test_ranks_sum_their_counts_and_get_equal_weights():
    first, second = run_on_ranks(2, initialize_on_half_of_the_vocabulary)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for half in first["tokens.weight"].chunk(2):
        assert_classes_are_clustered(half)
