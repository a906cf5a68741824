"""`unshare -n python -m plugins.tpu.compiler CHIP` compiles the sweep with libtpu, and prints what failed as JSON."""

import json
import os
import socket
import sys
from collections import Counter

from plugins.tpu import sweep

TOPOLOGIES = {"v5e": ("v5litepod-4", "v5e:2x2"), "v6e": ("v6e-4", "v6e:2x2")}


def absent_device(chip):
    """Loads libtpu, a binary that can query a cloud's metadata host."""
    if any(name != "lo" for _, name in socket.if_nameindex()):
        sys.exit("libtpu is loaded only in an empty network namespace; run this under `unshare -n`")
    accelerator, topology = TOPOLOGIES[chip]
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", TPU_ACCELERATOR_TYPE=accelerator, TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0", TPU_LOG_DIR="disabled", ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    )  # fmt: skip
    from jax.experimental import topologies

    return topologies.get_topology_desc(topology, "tpu").devices[0]


def compile_all(device, launches):
    import jax

    from opdock_tpu.pallas.over_torch_tpu import shapes_of

    mesh, sharding = jax.sharding.Mesh([device], ("x",)), jax.sharding.SingleDeviceSharding(device)
    compiled, failures = Counter(), []
    for launch in launches:
        try:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                executable = jax.jit(launch.program).lower(*shapes_of(launch.tensors, sharding=sharding)).compile()
        except Exception as error:
            failures.append(f"{launch}: {' '.join(str(error).split())[:400]}")
            continue
        compiled[launch.kernel] += 1
        if (size := executable.memory_analysis().temp_size_in_bytes) > launch.allowed_temporary:
            failures.append(f"{launch}: {size} bytes of temporaries")
    return {"compiled": compiled, "failures": failures}


def main(chip):
    device = absent_device(chip)
    launches = (launch for case in sweep.cases() for launch in sweep.launches(chip, case))
    print(json.dumps(compile_all(device, launches)))


if __name__ == "__main__":
    main(sys.argv[1])
