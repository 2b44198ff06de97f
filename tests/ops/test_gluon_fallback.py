"""Which failures of a Gluon launch leave the work to the portable kernel."""

from unittest import mock

import pytest
import torch

from vllm_plugin.ops.gluon_fallback import Fallback


def test_only_the_form_that_failed_is_given_up():
    fallback, launch = Fallback("the kernel"), mock.Mock()
    with pytest.warns(UserWarning, match=r"cannot build the kernel \(TypeError: no layout\)"):
        assert not fallback.attempt("wide", mock.Mock(side_effect=TypeError("at 3:\nno layout")))
    assert fallback.attempt("narrow", launch)
    launch.assert_called_once_with()
    assert (fallback.has_failed("wide"), fallback.has_failed("narrow")) == (True, False)


def test_running_out_of_memory_is_not_blamed_on_triton():
    fallback = Fallback("the kernel")
    with pytest.raises(torch.OutOfMemoryError):
        fallback.attempt("wide", mock.Mock(side_effect=torch.OutOfMemoryError()))
    assert not fallback.has_failed("wide")
