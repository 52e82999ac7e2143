import pytest


def mark_extended(names, *extended_names):
    """Returns `names` as test parameters, of which `extended_names` run only with -m extended."""
    assert set(extended_names) <= set(names)
    return [
        pytest.param(name, marks=[pytest.mark.extended] * (name in extended_names))
        for name in names
    ]
