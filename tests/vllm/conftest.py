import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """`small(family)` is the folder of a random model whose sizes vLLM's kernels accept."""
    from tests.vllm.making import save_small

    return functools.cache(lambda family: save_small(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def apart():
    """`apart(function, …)` calls it in one other process, which imports vLLM once for all."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
