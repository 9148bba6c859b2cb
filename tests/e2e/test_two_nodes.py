"""The smallest cluster, for the lanes on which a larger one takes too long."""

import cluster
import pytest
from harness import hold, run


@pytest.mark.heavy
@pytest.mark.one_node
@pytest.mark.firecracker_only
@pytest.mark.timeout(1800)
def test_a_sandbox_migrates_with_its_memory_and_a_nodes_death_loses_only_what_ran(
    server, s3, tools, tmp_path
):
    with cluster.running(server.program, tmp_path, (server.vmm, server.disk_export), s3, count=2) as pair:
        pair.cli("pull", f"oci:{tools}", "--name", "tools")
        sandbox = pair.create("tools", request_timeout=600)
        hold(sandbox)
        run(sandbox, "probe ask before")
        survivor = pair.owner(sandbox)
        (doomed,) = pair.others(survivor)
        pair.cli("move", sandbox.sandbox_id, doomed.name)
        assert pair.owner(sandbox) is doomed and run(sandbox, "probe ask notes") == "before"

        run(sandbox, "probe ask after")
        doomed.die()
        ending = survivor.ending(sandbox)
        assert ending["reason"] == "lost"
        assert run(pair.create(ending["lastSnapshotID"], request_timeout=600), "probe ask notes") == "before"
        # The dead node removes what it has left on the host.
        pair.start()
        pair.kill_all()
