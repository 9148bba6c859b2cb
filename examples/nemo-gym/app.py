"""A NeMo Gym resources server. Each rollout gets a sandbox with some files, and must delete the largest."""

from fastapi import FastAPI, Request
from nemo_gym.base_resources_server import (
    BaseResourcesServerConfig,
    BaseSeedSessionRequest,
    BaseSeedSessionResponse,
    BaseVerifyRequest,
    BaseVerifyResponse,
    SimpleResourcesServer,
)
from nemo_gym.sandbox import AsyncSandbox, SandboxSpec, resolve_provider_config
from nemo_gym.server_utils import SESSION_ID_KEY
from pydantic import BaseModel, PrivateAttr

WORKDIR = "/tmp/logs"


class Config(BaseResourcesServerConfig):
    sandbox_provider: str
    template: str


class SeedRequest(BaseSeedSessionRequest):
    sizes: dict[str, int]


class VerifyRequest(BaseVerifyRequest):
    sizes: dict[str, int]


class ShellRequest(BaseModel):
    command: str


class LargestFile(SimpleResourcesServer):
    ray_enabled = False
    config: Config
    _sandboxes: dict[str, AsyncSandbox] = PrivateAttr(default_factory=dict)

    def setup_webserver(self) -> FastAPI:
        app = super().setup_webserver()
        app.post("/shell")(self.shell)
        return app

    # NeMo Gym hands these methods to FastAPI, which passes whatever their signatures ask for.
    async def seed_session(self, request: Request, body: SeedRequest) -> BaseSeedSessionResponse:  # type: ignore[override]
        provider = resolve_provider_config(
            self.config.sandbox_provider, self.server_client.global_config_dict
        )
        files = {f"{WORKDIR}/{name}": "x" * size for name, size in body.sizes.items()}
        spec = SandboxSpec(image=self.config.template, workdir=WORKDIR, files=files)
        self._sandboxes[request.session[SESSION_ID_KEY]] = await AsyncSandbox(provider, spec).start()
        return BaseSeedSessionResponse()

    async def shell(self, request: Request, body: ShellRequest) -> str:
        result = await self._sandboxes[request.session[SESSION_ID_KEY]].exec(body.command)
        return (result.stdout or "") + (result.stderr or "")

    async def verify(self, request: Request, body: VerifyRequest) -> BaseVerifyResponse:  # type: ignore[override]
        async with self._sandboxes.pop(request.session[SESSION_ID_KEY]) as sandbox:
            listing = await sandbox.exec("ls")
        *smaller, _ = sorted(body.sizes, key=lambda name: body.sizes[name])
        reward = float(set((listing.stdout or "").splitlines()) == set(smaller))
        return BaseVerifyResponse(**body.model_dump(), reward=reward)


if __name__ == "__main__":
    LargestFile.run_webserver()
