import functools

import pytest

from kernel_files import kernel_in


@pytest.fixture
def kernel_of(tmp_path):
    return functools.partial(kernel_in, tmp_path)
