"""Errors that users catch."""

import inspect
import pickle

import pytest

from raytrain import errors

CLASSES = [
    cls for _, cls in inspect.getmembers(errors, inspect.isclass) if issubclass(cls, Exception)
]


@pytest.mark.parametrize("cls", CLASSES)
def test_an_error_can_cross_to_another_process(cls):
    error = cls("Why.", 15) if cls is errors.RunStopped else cls("Why.")
    error.add_note("Where.")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (cls, "Why.", vars(error))
