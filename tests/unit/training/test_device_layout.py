import pytest

import nerfool_jax as nj
from nerfool_jax.models.ibrnet.network import IBRNet
from nerfool_jax.runtime.profile import make_tpu_profile, use_profile
from nerfool_jax.training.device_layout import choose_device_layout


@pytest.mark.parametrize(
    ("batch_size", "view_count", "device_count", "expected"),
    [
        (8, 4, 8, (8, 1, 1)),
        (1, 4, 8, (1, 2, 4)),
        (2, 4, 4, (2, 1, 2)),
        (6, 1, 4, (3, 1, 1)),
        (1, 3, 2, (1, 1, 2)),
    ],
)
def test_device_layout_shards_rays_over_extra_devices(
    batch_size, view_count, device_count, expected
):
    model = nj.Model(IBRNet(), None)
    with use_profile(make_tpu_profile()):
        layout = choose_device_layout(batch_size, model, view_count, device_count)
    assert layout.local_shape == expected


@pytest.mark.parametrize(
    ("batch_size", "host_count", "expected_shape", "expected_indices"),
    [
        (8, 2, (4, 1, 1), [range(4), range(4, 8)]),
        (2, 4, (1, 1, 4), [range(1), range(1), range(1, 2), range(1, 2)]),
        (8, 3, (4, 1, 1), [range(8)] * 3),
    ],
)
def test_hosts_that_share_an_example_load_it(
    batch_size, host_count, expected_shape, expected_indices, monkeypatch
):
    with use_profile(make_tpu_profile()):
        layout = choose_device_layout(batch_size, nj.Model(IBRNet(), None), 4, 4, host_count)
    assert layout.local_shape == expected_shape
    monkeypatch.setattr("jax.process_count", lambda: host_count)
    for host, expected in enumerate(expected_indices):
        monkeypatch.setattr("jax.process_index", lambda host=host: host)
        assert layout.local_batch_indices == expected
