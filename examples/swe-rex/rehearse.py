"""Runs one command on the task in ../median through SWE-ReX, which reaches it by a published port.

aenv with-docker python examples/swe-rex/rehearse.py "sed -i '$ s/.*/    return 0/' median.py"
"""

import asyncio
import sys

from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest


async def main(command: str) -> None:
    deployment = DockerDeployment(image="median")
    await deployment.start()  # type: ignore[no-untyped-call]
    try:
        runtime = deployment.runtime
        await runtime.create_session(CreateBashSessionRequest(startup_timeout=60))
        await runtime.run_in_session(BashAction(command=command))
        tests = await runtime.execute(Command(command=["python3", "-m", "unittest", "check_median"]))
        print("reward:", int(tests.exit_code == 0))
    finally:
        await deployment.stop()  # type: ignore[no-untyped-call]


asyncio.run(main(sys.argv[1]))
