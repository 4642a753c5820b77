"""One of the two processes of test_distributed.py: `python -m ... PORT RANK`."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.calls import CALLS, assert_all_close

address = f"127.0.0.1:{sys.argv[1]}"
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address,
    2,
    int(sys.argv[2]),
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)

checked = 0
for call in (call for call in CALLS if call.sample.info.product):
    operands = call.operands(8)
    expected = [np.asarray(x) for x in call.expected(*operands)]
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.sharding.Mesh(jax.devices(), ("x",), axis_types=(kind,))
        placed = [
            jax.make_array_from_callback(
                x.shape, NamedSharding(mesh, P("x") if batched else P()), x.__getitem__
            )
            for x, batched in zip(operands, call.batched(), strict=True)
        ]
        with jax.set_mesh(mesh):
            compiled = jax.jit(call.with_gradients).lower(*placed).compile()
        assert "jax_devops_cpu_" in compiled.as_text() and "all-gather" not in compiled.as_text()
        for found, whole in zip(compiled(*placed), expected, strict=True):
            for shard in found.addressable_shards:
                assert_all_close(shard.data, whole[shard.index])
        checked += 1
print(f"{checked} programs right on {jax.device_count()} devices")
