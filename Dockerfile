# The image aenv-server. docs/deploying.md says how to run it.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && install --strip target/release/aenv /usr/local/bin/ && rm -r target

FROM debian:bookworm-slim
# QEMU is for hosts without KVM, and mmdebstrap for `aenv template base`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates e2fsprogs kmod mmdebstrap nftables qemu-system-x86 tini xz-utils \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/aenv /usr/local/bin/
ENV AENV_ASSETS=/usr/lib/aenv AENV_LISTEN=0.0.0.0:8080
RUN aenv setup && rm -rf /var/lib/apt/lists/*
COPY deploy/entrypoint /usr/local/bin/
VOLUME /var/lib/aenv
EXPOSE 8080
ENTRYPOINT ["tini", "--", "entrypoint"]
CMD ["serve"]
